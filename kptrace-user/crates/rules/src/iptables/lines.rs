//! Tells the lines of a dump from each other, and from whatever was pasted with them.

use super::options::{Words, ends_inside_quotes};

/// The kernel's limit on a comment, which is the only text in a rule that can span many lines.
const LONGEST_COMMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Line<'a> {
    /// `*nat`
    Table(&'a str),
    /// `:FORWARD DROP [0:0]`, whose policy is `-` for a user's chain.
    Declaration {
        chain: &'a str,
        policy: &'a str,
    },
    /// `-P FORWARD DROP`
    Policy {
        chain: &'a str,
        policy: &'a str,
    },
    /// `-N KUBE-FORWARD`
    NewChain(&'a str),
    /// `-A FORWARD …`, without the counters before it.
    Rule {
        chain: &'a str,
        text: &'a str,
    },
    Commit,
    /// `create NAME …` or `add NAME …`
    Set,
    /// A shell prompt with an iptables command.
    Command,
    Comment,
    Other,
}

/// Each line that is not blank, trimmed, with its number and its kind.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str, Line<'_>)> {
    let (mut rest, mut next_number) = (text, 1);
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let number = next_number;
            let mut end = rest.find('\n').unwrap_or(rest.len());
            let mut kind = classify(trim(&rest[..end]));
            if matches!(kind, Line::Rule { .. }) && ends_inside_quotes(&rest[..end]) {
                // iptables prints a line break in a comment as it is.
                match end_of_quotes(rest, end) {
                    Some(later) => {
                        next_number += rest[end..later].matches('\n').count();
                        end = later;
                        kind = classify(trim(&rest[..end]));
                    }
                    None => kind = Line::Other,
                }
            }
            let line = trim(&rest[..end]);
            rest = rest.get(end + 1..).unwrap_or_default();
            next_number += 1;
            if !line.is_empty() {
                return Some((number, line, kind));
            }
        }
        None
    })
}

/// The end of the first line after `from` that closes the open quotes.
fn end_of_quotes(text: &str, from: usize) -> Option<usize> {
    let mut end = from;
    // Escapes can double a comment's length.
    while end < text.len() && end - from <= 2 * LONGEST_COMMENT {
        end = text[end + 1..].find('\n').map_or(text.len(), |length| end + 1 + length);
        if !ends_inside_quotes(&text[..end]) {
            return Some(end);
        }
    }
    None
}

/// Mail and Markdown quote with `>`, and joined files keep their byte order marks.
pub(crate) fn trim(line: &str) -> &str {
    line.trim_start_matches(|first: char| first.is_whitespace() || matches!(first, '>' | '\u{feff}')).trim_end()
}

fn classify(line: &str) -> Line<'_> {
    let counters = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let line = match counters {
        Some((counts, rest)) if counts.bytes().all(|byte| byte.is_ascii_digit() || byte == b':') => rest.trim_start(),
        _ => line,
    };
    let mut words = line.split_whitespace();
    match (words.next().unwrap_or_default(), words.next(), words.next()) {
        ("-A" | "--append", Some(chain), _) => Line::Rule { chain, text: line },
        ("-P", Some(chain), policy) => Line::Policy { chain, policy: policy.unwrap_or_default() },
        ("-N", Some(chain), None) => Line::NewChain(chain),
        ("COMMIT", None, _) => Line::Commit,
        ("create" | "add", Some(_), Some(_)) => Line::Set,
        (first, None, _) if first.strip_prefix('*').is_some_and(is_lowercase_word) => Line::Table(&first[1..]),
        (first, Some(policy), counters)
            if first.len() > 1 && first.starts_with(':') && counters.is_none_or(|word| word.starts_with('[')) =>
        {
            Line::Declaration { chain: &first[1..], policy }
        }
        _ if is_list_command(line) => Line::Command,
        // With bare carriage returns for line ends, a whole dump would pass for one comment.
        (first, ..) if first.starts_with('#') && !line.contains('\r') => Line::Comment,
        _ => Line::Other,
    }
}

fn is_lowercase_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_lowercase())
}

fn is_list_command(line: &str) -> bool {
    line.contains("tables") && Words::new(line).any(|word| word == "-S" || word == "--list-rules")
}
