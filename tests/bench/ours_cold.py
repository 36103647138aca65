"""eventgraph with a new engine for each turn of `react`, so that each folds the thread anew."""

import ours


class Adapter(ours.Adapter):
    keeps_engine = False
