//! An attempt as Markdown, for a ticket. Text from outside stays text there too.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use model::{
    report::{Certainty, Report},
    text::{self, printable},
};

use crate::story;

const MAX_COPIES: u32 = 1000;

/// Writes a new file in `directory`, and returns its path. It holds rules and addresses, so only its owner may read it.
pub fn save(report: &Report, directory: &Path) -> io::Result<PathBuf> {
    // The id may come from a recording, so it must not be able to name another directory.
    let id: String = report.id.chars().filter(|next| next.is_ascii_alphanumeric() || *next == '-').take(40).collect();
    for copy in 1..=MAX_COPIES {
        let suffix = if copy == 1 { String::new() } else { format!(".{copy}") };
        let path = directory.join(format!("kptrace-{id}{suffix}.md"));
        match File::options().write(true).create_new(true).mode(0o600).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => {
                created?.write_all(document(report, 1).as_bytes()).inspect_err(|_| _ = fs::remove_file(&path))?;
                return Ok(path);
            }
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

/// `level` is that of its title.
pub fn document(report: &Report, level: usize) -> String {
    let (top, sub) = ("#".repeat(level), "#".repeat(level + 1));
    let title = format!("{} on {}: {} → {}", report.headline(), report.route(), report.client, report.destination);
    let mut parts = vec![format!("{top} {}", escape(&title)), facts(report)];
    if let Some(cause) = &report.cause {
        let certainty = if cause.certainty == Certainty::Inferred { "inferred" } else { "observed" };
        parts.push(format!("{sub} Why\n\n{} (`{}`, {certainty})", escape(&cause.summary), cause.code));
        parts.extend(bullets(&sub, "Evidence", cause.evidence.iter()));
    }
    let path = story::path_lines(report).into_iter().map(|line| {
        format!("{} {:16} {}", if line.is_failure { '✗' } else { ' ' }, line.place, line.what).trim_end().to_owned()
    });
    parts.push(format!("{sub} Path\n\n{}", fenced("text", path)));
    if let Some(rule) = &report.rule {
        parts.push(format!("{sub} Rule\n\n{}", escape(&story::rule_title(report, rule))));
        let lines = story::rule_lines(rule);
        let line = |line: &story::RuleLine| {
            format!(
                "{} {:>3} {}",
                if line.has_decided { story::rule_mark(report) } else { ' ' },
                line.position,
                line.text
            )
        };
        parts.extend((!lines.is_empty()).then(|| fenced("text", lines.iter().map(line))));
    }
    parts.extend(bullets(&sub, "Notes", report.notes.iter().map(|note| &note.summary)));
    if let Some(fix) = report.cause.as_ref().map(|cause| &cause.fix) {
        parts.push(format!("{sub} Fix\n\n{}", escape(&fix.summary)));
        parts.extend(fix.command.clone().map(|command| fenced("sh", [command])));
        parts.extend(fix.persistence.as_deref().map(escape));
        parts.extend(fix.undo.clone().map(|undo| format!("To undo it:\n\n{}", fenced("sh", [undo]))));
    }
    parts.join("\n\n") + "\n"
}

fn facts(report: &Report) -> String {
    let facts = [
        ("Time", Some(format!("{:.3}", report.time))),
        ("Service", report.service.as_ref().map(ToString::to_string)),
        ("Handling", Some(story::handling(report))),
        ("Answered after", report.answer_time().map(text::time)),
        ("SYNs", report.udp.is_none().then(|| report.syns.to_string())),
        ("UDP datagrams", report.udp.map(|udp| udp.datagrams.to_string())),
        ("Attempt", Some(report.id.to_string())),
    ];
    let lines = facts.into_iter().filter_map(|(name, value)| Some(format!("- **{name}:** {}", escape(&value?))));
    lines.collect::<Vec<_>>().join("\n")
}

fn bullets<'a>(sub: &str, title: &str, items: impl Iterator<Item = &'a String>) -> Option<String> {
    let list: String = items.map(|item| format!("\n- {}", escape(item))).collect();
    (!list.is_empty()).then(|| format!("{sub} {title}\n{list}"))
}

/// A code block whose fence is longer than any that its lines hold.
fn fenced(language: &str, lines: impl IntoIterator<Item = String>) -> String {
    let body: String = lines.into_iter().map(|line| format!("{}\n", printable(&line))).collect();
    let longest = body.split(|next| next != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{body}{fence}")
}

/// One line in which nothing is emphasis, HTML, a link or the start of a block.
pub fn escape(text: &str) -> String {
    let (text, mut escaped) = (printable(text), String::new());
    let text = text.trim();
    for (index, character) in text.char_indices() {
        let (before, rest) = text.split_at(index);
        let numbers_a_list = !before.is_empty()
            && before.bytes().all(|byte| byte.is_ascii_digit())
            && matches!(rest.as_bytes(), [b'.' | b')'] | [b'.' | b')', b' ', ..]);
        let starts_block = before.is_empty() && "-+=".contains(character) || numbers_a_list;
        let starts_link = rest.starts_with("://") || character == '.' && before.to_ascii_lowercase().ends_with("www");
        if "\\`*_[]<>&|#~@$".contains(character) || starts_block || starts_link {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn a_number_is_escaped_only_where_it_would_start_a_list() {
        assert_eq!(["1. a", "12)", "0.09 ms", "10.32.2.2"].map(escape), [r"1\. a", r"12\)", "0.09 ms", "10.32.2.2"]);
    }
}
