//! Numbers and shapes as findings print them.

/// As in `32,768`.
pub fn count(number: impl TryInto<u64>) -> String {
    let digits = number.try_into().unwrap_or(u64::MAX).to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// As in `1 op` and `2 ops`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// Three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize;
    match value.abs() {
        0.0 => "0".into(),
        1e-3..1e6 => format!("{value:.decimals$}"),
        _ => format!("{value:.2e}"),
    }
}

/// Two numbers, with enough digits to tell them apart.
pub fn contrast(first: f64, second: f64) -> [String; 2] {
    let precise = |digits| [first, second].map(|value| format!("{value:.digits$e}"));
    let mut choices = [[first, second].map(figure)].into_iter().chain((3..16).map(precise));
    choices.find(|[a, b]| a != b).unwrap_or_else(|| precise(16))
}

/// A relative error, as in `1.00%` or `2,400 times its size`.
pub fn relative(error: f64) -> String {
    match error {
        ..10.0 => format!("{}%", figure(100.0 * error)),
        10.0..1e9 => format!("{} times its size", count(error.round() as u64)),
        _ if error.is_finite() => format!("{error:.1e} times its size"),
        _ => "an unbounded amount".into(),
    }
}

/// As in `[8194, 4]`.
pub fn shape(sizes: &[usize]) -> String {
    format!("[{}]", list(sizes.iter().map(usize::to_string)))
}

/// Joins with commas.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// `aten.mm` for `aten.mm.default`.
pub fn without_overload(op: &str) -> &str {
    op.match_indices('.').nth(1).map_or(op, |(dot, _)| &op[..dot])
}
