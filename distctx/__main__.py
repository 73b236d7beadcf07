from distctx.cli import main

raise SystemExit(main())
