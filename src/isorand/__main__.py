from isorand.cli import main

raise SystemExit(main())
