//! Compares results, aligns op streams and words the findings.
