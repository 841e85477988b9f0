import sys

from keras_tricks_cli.main import main

sys.exit(main())
