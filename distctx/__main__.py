"""`python -m distctx` is the `distctx` command."""

from distctx.cli import main

raise SystemExit(main())
