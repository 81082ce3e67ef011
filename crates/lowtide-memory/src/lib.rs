//! Memory timelines, their files, and models of the CUDA and MPS allocators.
