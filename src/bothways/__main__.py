"""python -m bothways"""

from bothways.cli.app import main

raise SystemExit(main())
