//! Summaries, pages and pictures of memory timelines.
