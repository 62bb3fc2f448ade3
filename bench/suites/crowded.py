"""Small collectives when devices outnumber cores."""

from bench.collectives import KIB, PATTERNS
from bench.session import Session
from bench.suites.collectives import against_lax


def run(session: Session) -> None:
    against_lax(session, "crowded", PATTERNS, {KIB: 4}, devices=8)
