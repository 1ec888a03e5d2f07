import sys

from torchx_prof.cli.main import main

sys.exit(main())
