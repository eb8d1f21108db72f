import os

import standins

standins.install(os.environ.get("STANDIN", ""))
