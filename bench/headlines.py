"""The figures that the manual leads with, each against the strongest peer, and those it loses."""

from dataclasses import dataclass

from bench.results import Ratio, Results, Row
from bench.tables import has_words

TIE = 0.95  # a ratio from here to 1 is within the noise of a run

_PLAIN = "vs best JAX"
# Other ratios are against a limit of the machine, or another way to use jaxcoll.
_PEERS = ("JAX", "lax", "XLA", "dense", "gloo", "MPI", "oneDNN", "torch", "ucx_perftest")


@dataclass(frozen=True)
class Headline:
    work: str
    peer: str
    case: str  # as for --match, beginning with the table
    ratio: str
    in_readme: bool = False

    def find(self, results: Results) -> Ratio | None:
        rows = results.rows(self.case.split()[0])
        ratios = [
            r for row in rows if has_words(row.table, row.case, self.case) for r in row.ratios
        ]
        return next((ratio for ratio in ratios if ratio.name == self.ratio), None)


def _matmul(work: str, case: str, in_readme: bool = False) -> Headline:
    return Headline(work, "the best plain JAX", case, _PLAIN, in_readme)


def _unchanged(work: str, case: str, in_readme: bool = False) -> Headline:
    return Headline(work, "the same program without it", case, "vs XLA", in_readme)


def _psums(size: str, in_readme: bool) -> list[Headline]:
    case = f"psum {size.replace(' ', '')}"
    return [
        Headline(
            f"`psum` of {size}, one process",
            "`lax`",
            f"collectives-f32 {case}",
            "vs lax",
            in_readme,
        ),
        Headline(
            f"`psum` of {size}, two processes",
            "the best MPI",
            f"processes {case}",
            "vs best MPI",
            in_readme,
        ),
    ]


HEADLINES = [
    _matmul("fp8 matmul + reduce-scatter, 2 x 2048 x 4096", "fused 2x2048x4096"),
    _matmul("fp8 matmul + reduce-scatter, 16 x 7168 x 4096", "fused 16x7168x4096", True),
    _matmul("fp8 matmul + reduce-scatter, 512 x 7168 x 4096", "fused 512x7168x4096", True),
    _matmul("fp8 matmul + reduce-scatter, 2048 x 2048 x 2048", "fused 2048x2048x2048"),
    _matmul("Llama with int8 weights, decoding", "llama-speed decode int8", True),
    _matmul("Llama with int8 weights, prefill", "llama-speed prefill int8"),
    Headline("`ragged_dot`, 512 rows", "padded dense dots", "ragged-dot", "vs dense"),
    _unchanged("`enable()`, a scan over small layers", "unchanged scan", True),
    _unchanged("`enable()`, bf16 Llama decoding", "unchanged Llama", True),
    _unchanged("`enable()`, a Flax step with FSDP", "unchanged FSDP"),
    _unchanged("`enable()`, a data-parallel step on two processes", "unchanged data-parallel"),
    *_psums("1 KiB", True),
    *_psums("1 MiB", False),
    *_psums("16 MiB", True),
    Headline("`psum` of 16 MiB, two hosts", "`lax` over gloo", "hosts psum 16MiB", "vs gloo"),
    Headline(
        "a 1 KiB message's round trip, two hosts",
        "two `lax.ppermute`s",
        "network-messages 1KiB",
        "vs gloo",
    ),
    Headline("expert dispatch and combine", "a padded `lax.all_to_all`", "experts", "vs lax"),
]


def found(results: Results) -> dict[Headline, Ratio]:
    return {each: ratio for each in HEADLINES if (ratio := each.find(results))}


def losses(results: Results) -> list[tuple[Row, Ratio]]:
    """Each row in which a peer is faster, with the ratio against its fastest."""
    lost = []
    for row in (row for suite in results.suites.values() for row in suite.rows):
        peers = [r for r in row.ratios if r.name.startswith("vs ")]
        peers = [r for r in peers if r.name.endswith(_PEERS)]
        if peers and (worst := min(peers, key=lambda ratio: ratio.value)).value < TIE:
            lost.append((row, worst))
    return lost
