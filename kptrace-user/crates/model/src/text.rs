//! Keeps text from outside (rule comments, device, process and Service names) as mere text.

use std::{borrow::Cow, time::Duration};

/// Whether a terminal would act on this character, or reorder or hide text because of it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// One line that is safe to show on a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let mut safe = String::new();
    for character in text.chars() {
        if is_unprintable(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe.into()
}

/// One shell word that cannot be taken for an option.
pub fn word(text: &str) -> String {
    let text = printable(text);
    let text = if text.starts_with('-') { format!("\\{text}").into() } else { text };
    // Only a NUL cannot be quoted, and `printable` has escaped it.
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

/// Whether `nft`, which joins its arguments and parses them again, reads this as one name.
pub fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|next| next.is_ascii_alphanumeric() || "_-./".contains(next))
}

/// The text of a C string, or of a fixed field padded with NULs.
pub fn from_c(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// "a, b, c and 4 more".
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > SHOWN + 1 {
        let rest = items.split_off(SHOWN).len();
        items.push(format!("{rest} more"));
    }
    match items.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
        None => "none".into(),
    }
}

/// ". Did you mean shop/db?", or nothing. `name` gives the part of a candidate that is compared.
pub fn near<T: ToString>(wanted: &str, all: impl IntoIterator<Item = T>, name: impl Fn(&T) -> &str) -> String {
    const LEAST_LIKENESS: f64 = 0.8;
    const SHOWN: usize = 3;
    let likeness = |other: &str| {
        let has_it = other.contains(wanted) || wanted.contains(other);
        strsim::jaro_winkler(wanted, other)
            .max(if has_it { LEAST_LIKENESS } else { 0.0 })
            .max(if strsim::osa_distance(wanted, other) == 1 { LEAST_LIKENESS } else { 0.0 })
    };
    let mut alike: Vec<_> =
        all.into_iter().map(|it| (likeness(name(&it)), it.to_string())).filter(|it| it.0 >= LEAST_LIKENESS).collect();
    alike.sort_by(|one, other| other.0.total_cmp(&one.0).then_with(|| one.1.cmp(&other.1)));
    alike.dedup();
    let names: Vec<_> = alike.into_iter().take(SHOWN).map(|(_, name)| name).collect();
    if names.is_empty() { String::new() } else { format!(". Did you mean {}?", names.join(" or ")) }
}

/// "app=web,tier=front", as kubectl takes it.
pub fn selector(labels: &std::collections::BTreeMap<String, String>) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// A clause, as the start of a sentence.
pub fn capitalized(clause: &str) -> String {
    let mut characters = clause.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}

/// What a node has said of itself, for a reader who is elsewhere.
pub fn naming(text: &str, node: &str) -> String {
    text.replace("This node", node).replace("this node", node)
}

/// "0.71 ms", "266 ms", "1.03 s".
pub fn time(time: Duration) -> String {
    match time.as_secs_f64() * 1e3 {
        milliseconds @ ..0.995 => format!("{milliseconds:.2} ms"),
        milliseconds @ ..9.95 => format!("{milliseconds:.1} ms"),
        milliseconds @ ..999.5 => format!("{milliseconds:.0} ms"),
        milliseconds => format!("{:.2} s", milliseconds / 1e3),
    }
}

/// "1 rule", "2 rules".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_sequences_are_shown_not_obeyed() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }

    #[test]
    fn lists_read_as_english() {
        assert_eq!(list(["a"]), "a");
        assert_eq!(list(["a", "b", "c"]), "a, b and c");
        assert_eq!(list(1..=9), "1, 2, 3, 4, 5 and 4 more");
    }

    #[test]
    fn the_nearest_names_come_first() {
        let near = |wanted| near(wanted, ["front-7d9c-x2", "db", "dbs", "cache"], |name| name);
        assert_eq!(near("front"), ". Did you mean front-7d9c-x2?");
        assert_eq!(near("bd"), ". Did you mean db?");
        assert_eq!(near("dbs"), ". Did you mean dbs or db?");
        assert_eq!(near("web"), "");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_is_one_harmless_shell_word(text in r#"(?s)[-$`;'" \n\x00\x1b]{0,3}.{0,12}"#) {
            let quoted = word(&text);
            let words = shlex::split(&quoted).unwrap();
            prop_assert_eq!(words.len(), 1);
            prop_assert!(!words[0].starts_with('-'));
            prop_assert!(!quoted.contains(is_unprintable));
        }
    }
}
