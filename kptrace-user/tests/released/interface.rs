//! The commands, flags, exit codes and JSON Schema that programs were written against.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::Value;

use crate::{compare::differences, kptrace, stored};

/// `flags.json` has each command's flags as its help writes them, with the values that they take.
#[test]
fn every_flag_and_value_is_still_there() {
    let commands: BTreeMap<String, BTreeMap<String, Vec<String>>> =
        serde_json::from_str(&stored("flags.json")).unwrap();
    assert_eq!(commands.len(), 8);
    for (command, flags) in commands {
        let help = String::from_utf8(kptrace(Path::new("."), &[&command, "--help"]).stdout).unwrap();
        let is_flag = |line: &&str| line.trim_start().starts_with(['-', '<', '[']) && !line.starts_with("       ");
        for (flag, values) in flags {
            // What its value is called is only wording.
            let start = flag.find(" <").map_or(&*flag, |end| &flag[..end + 2]);
            let mut lines = help.lines().skip_while(|line| !is_flag(line) || !line.trim_start().starts_with(start));
            let first = lines.next().unwrap_or_else(|| panic!("`{command}` has lost `{flag}`"));
            let entry: Vec<_> = [first].into_iter().chain(lines.take_while(|line| !is_flag(line))).collect();
            let words: Vec<_> = entry.iter().flat_map(|line| line.split([' ', ',', ':', ']'])).collect();
            for value in values {
                assert!(words.contains(&value.as_str()), "`{command} {flag}` has lost `{value}`");
            }
        }
    }
}

/// `check`'s own 0, 1 and 2 need a node, so the lab tests those.
#[test]
fn exit_codes_are_the_same() {
    let directory = tempfile::tempdir().unwrap();
    let whole = include_str!("../../../tests/recordings/version-1.kpt");
    for (name, text) in [
        ("whole.kpt", whole),
        ("cut.kpt", &whole[..whole.len() / 2]),
        ("damaged.kpt", &whole.replacen(r#"{"tick""#, r#"{"tick"#, 1)),
        ("rules.save", include_str!("../../../tests/rules/kube-proxy.save")),
    ] {
        fs::write(directory.path().join(name), text).unwrap();
    }
    for (arguments, code) in [
        ("--version", 0),
        ("no-such-command", 2),
        ("completions bash", 0),
        ("manifest", 0),
        ("replay whole.kpt", 0),
        ("replay cut.kpt", 0),
        ("replay damaged.kpt", 1),
        ("replay absent.kpt", 1),
        ("replay", 2),
        ("explain --port 30465 --rules rules.save", 0),
        ("explain --port 30465 --rules whole.kpt", 1),
        ("explain --rules rules.save", 2),
        ("watch --write whole.kpt", 1),
        ("watch --port http", 2),
        ("watch --read-only --force-rule-trace", 2),
        ("ports http", 2),
        ("doctor --output xml", 2),
        ("check --port http", 3),
        ("check --services absent.yaml --no-api", 3),
    ] {
        let output = kptrace(directory.path(), &arguments.split(' ').collect::<Vec<_>>());
        assert_eq!(output.status.code(), Some(code), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn the_schema_has_only_grown() {
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let (released, today) = (parse(&stored("schema.json")), parse(include_str!("../../../docs/schema.json")));
    assert_eq!(differences(&released, &today, &[]), []);
}
