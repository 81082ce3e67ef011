//! The HTML page: one file that loads nothing.
//!
//! Users' text reaches the script as JSON, and the script only ever sets `textContent`.

mod data;

use crate::Named;
use crate::json::to_json;
use crate::words::{self, escape};

const STYLE: &str = include_str!("page.css");
const BODY: &str = include_str!("body.html");
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("trace.js"),
    include_str!("chart.js"),
    include_str!("tables.js"),
    include_str!("main.js"),
);

/// The whole page for `files`.
pub fn page(files: &[Named]) -> String {
    let short = words::shortened(files);
    let names: Vec<_> = short.iter().map(|file| words::plain(file.name)).collect();
    let title = escape(&names.join(", "));
    let headlines =
        words::headlines(&short).into_iter().map(|line| format!("<p>{}</p>", escape(&line)));
    let headlines: String = headlines.collect();

    // With no `<` in it, nothing can end the script element early.
    let data = to_json(&data::of(files, &short)).replace('<', "\\u003c");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{title} · lowtide</title>
<style>
{STYLE}</style>
<header id="headline">{headlines}</header>
<noscript>The chart needs JavaScript. For a picture, use lowtide report -o OUT.png.</noscript>
{BODY}<script type="application/json" id="data">{data}</script>
<script>
{SCRIPT}</script>
</html>
"#
    )
}

/// The page as a fragment for a notebook, shut off from the notebook's own document.
pub fn notebook(files: &[Named]) -> String {
    format!(
        r#"<iframe title="lowtide memory report" sandbox="allow-scripts" style="{}" srcdoc="{}"></iframe>"#,
        "width: 100%; height: 900px; border: 0",
        escape(&page(files))
    )
}
