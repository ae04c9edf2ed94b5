"""A stage is an op that can apply a norm and activation on its way in, and measure the moments of
its output on its way out. `planning` picks the back end for one, and `function` runs it."""
