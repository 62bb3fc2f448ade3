"""The compiler pass, which edits a program after XLA has optimized it."""
