"""h_t = a_t * h_{t-1} + b_t along any dimension."""
