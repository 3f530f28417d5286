"""Makes a `Profile` of a sampled step: `profiler` leads, and the rest each work out one part of it."""
