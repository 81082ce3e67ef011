//! Turns allocator events into a timeline, and emulates a GPU's memory use.
