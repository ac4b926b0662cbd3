//! Finds the YAML and JSON documents in a file, as people save and paste them.

use std::collections::HashSet;

pub struct Document {
    /// The number of the file's line that it starts on.
    pub line: usize,
    pub text: String,
}

/// Output that was added with `>>` has no `---` before it, so a document also ends where one of its keys comes again.
pub fn split(text: &str) -> Vec<Document> {
    let (lines, mut starts, mut keys) = (output_lines(text), vec![0], HashSet::new());
    let (mut is_json, mut last_key) = (false, (0, ""));
    for (index, line) in lines.iter().enumerate() {
        let key = key(line);
        if line.starts_with("---") || line.starts_with('{') || key.is_some_and(|key| is_json || keys.contains(key)) {
            // kubectl sorts keys, so this one of an EndpointSlice comes before the one that is repeated.
            let began_before = key == Some("apiVersion") && last_key.1 == "addressType" && keys.len() > 1;
            starts.push(if began_before { last_key.0 } else { index });
            (is_json, keys) = (line.starts_with('{'), HashSet::from_iter(began_before.then_some(last_key.1)));
        }
        keys.extend(key);
        last_key = key.map_or(last_key, |key| (index, key));
    }
    let ends = starts.iter().skip(1).copied().chain([lines.len()]);
    let document = |(start, end): (&usize, usize)| Document { line: start + 1, text: lines[*start..end].join("\n") };
    starts.iter().zip(ends).map(document).filter(|it| !it.text.trim_start_matches("---").trim().is_empty()).collect()
}

/// The line's key, if it is one of a document's own.
fn key(line: &str) -> Option<&str> {
    let word = line.split(' ').next()?.strip_suffix(':')?;
    (word.starts_with(char::is_lowercase) && word.chars().all(char::is_alphanumeric)).then_some(word)
}

/// Every line without the quoting and indentation of a paste. Those that are not kubectl's output are blank, so that
/// the numbers stay.
fn output_lines(text: &str) -> Vec<&str> {
    let is_fence = |line: &&str| ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
    let mut is_inside = !text.lines().map(unquoted).any(|line| is_fence(&line));
    let mut margin = None;
    let output = |line| {
        if is_fence(&line) {
            (is_inside, margin) = (!is_inside, None);
        }
        let content = str::trim_start(line);
        let opens =
            matches!(key(content), Some("apiVersion" | "addressType" | "kind" | "items")) || content.starts_with('{');
        margin = margin.or(opens.then_some(line.len() - content.len()));
        let own =
            margin.and_then(|margin| line.split_at_checked(margin)).filter(|(before, _)| before.trim().is_empty());
        let is_output = |own: &&str| key(own).is_some() || own.starts_with([' ', '\t', '-', '{', '}', '"', ']']);
        own.map(|(_, own)| own).filter(is_output).filter(|_| is_inside).unwrap_or_default()
    };
    text.lines().map(unquoted).map(output).collect()
}

/// Mail and Markdown quote with `>`, and joined files keep their byte order marks.
fn unquoted(line: &str) -> &str {
    let mut line = line.trim_start_matches('\u{feff}');
    while let Some(rest) = line.strip_prefix('>') {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}
