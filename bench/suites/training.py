"""The Flax example's held-out loss after 200 steps with `compute_dtype`, against plain bf16's."""

from bench.results import Ratio, Row
from bench.session import Session

LOSS_LIMIT = 0.05


def run(session: Session) -> None:
    try:
        from examples.flax.model import Sizes
        from examples.flax.training import DOTS, Trainer
    except ImportError as error:
        session.note(f"training: not measured, since {error.name} is not installed")
        return
    sizes, steps = session.pick((Sizes(), 200), check=(Sizes(16, 1, 2, 8, 2), 10))

    def train(name: str) -> tuple[Trainer, float]:
        trainer = Trainer(DOTS[name], sizes, steps)
        for _ in range(steps):
            trainer.step()
        return trainer, trainer.held_out_loss()

    usual, wanted = train("lax")
    for name in session.pick(["bf16", "fp8", "int8"], check=["fp8"]):
        trainer, loss = train(name)
        speed = session.compare({"jaxcoll": trainer.step, "lax": usual.step})
        ratios = [
            Ratio("closeness", min(loss / wanted, wanted / loss), 1 / (1 + LOSS_LIMIT)),
            Ratio("a step vs lax", speed.speedup("jaxcoll", over="lax")),
        ]
        values = {"loss": loss, "with lax in bf16": wanted}
        session.record(Row("training", {"dots": name, "steps": steps}, values, ratios, ""))
