"""GPT-2's perplexity in fp8, on two and four devices, against that in f32."""

from bench import ranks
from bench.gpt2 import quality
from bench.gpt2.linears import Fused
from bench.gpt2.model import Model
from bench.results import Ratio, Row
from bench.session import Session
from bench.suites.gpt2 import load


def run(session: Session) -> None:
    if (loaded := load(session)) is None:
        return
    trained, text = loaded
    wanted = quality.reference(trained).perplexity(text)
    for devices in session.pick([2, 4], check=[4]):
        got = Model(trained, Fused(), ranks.line(devices)).perplexity(text)
        closeness = min(got / wanted, wanted / got)
        ratio = Ratio("closeness", closeness, 1 / (1 + quality.PERPLEXITY_LIMIT))
        case = {"devices": devices, "tokens": len(text)}
        session.record(Row("gpt2-perplexity", case, {"fp8": got, "f32": wanted}, [ratio], ""))
        # A check rather than a timing, so a miss fails the suite. Untrained weights stray further.
        if not closeness >= session.pick(ratio.target, check=0.9):
            raise AssertionError(f"the perplexity is {got:.2f} in fp8, but {wanted:.2f} in f32")
