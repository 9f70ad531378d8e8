"""Compiled code and custom kernels. Nothing here imports Dynamo, Inductor or Triton."""
