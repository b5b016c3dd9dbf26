import numpy as np
import popdist  # noqa: F401
from popxl_programs import make_session

import ckptstore  # noqa: F401

session = make_session()
inputs = {session.source: np.ones(100, np.float32)}
total_steps = 101
