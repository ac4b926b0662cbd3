//! The manual has no link, flag or cause code that does not exist.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const COMMANDS: [&str; 9] =
    ["why", "watch", "replay", "explain", "ports", "check", "manifest", "doctor", "completions"];
/// Other programs' flags that the pages name by themselves.
const OTHER_FLAGS: &str =
    "--ctorigdstport --dport --iptables-localhost-nodeports --kubelets --permanent --random-fully --symptom --url";
/// What looks like a cause's code, and is something else.
const OTHER_WORDS: &str = "apt-get bridge-nf-call-iptables current-context ebtables-legacy firewall-cmd iptables-save kube-dns
    kube-system kubectl-kptrace proxy-url kptrace-ebpf kptrace-user silent-master firewalld-iptables block-list drop-report
    drop-functions drop-reasons leftover-table rule-text rule-trace port-unreachable
    node-port health-check-node-port host-port kube-proxy-metrics kube-proxy-health service-port target-port port-shared
    ephemeral-overlap fact-changes udp-fact kptrace-recording kptrace-cluster-recording kptrace-flight-recording";

fn pages() -> Vec<(PathBuf, String)> {
    let files =
        ["", "docs", "docs/contributing"].into_iter().flat_map(|it| fs::read_dir(Path::new(ROOT).join(it)).unwrap());
    let pages = files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The page outside its code blocks, and the lines inside them.
fn prose_and_blocks(page: &str) -> (String, Vec<&str>) {
    let parts = || page.split("```");
    (parts().step_by(2).collect(), parts().skip(1).step_by(2).flat_map(str::lines).collect())
}

fn spans(prose: &str) -> impl Iterator<Item = &str> {
    prose.split('`').skip(1).step_by(2)
}

fn flags(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|next: char| !next.is_ascii_alphanumeric() && next != '-');
    words.filter(|word| word.strip_prefix("--").is_some_and(|rest| rest.starts_with(char::is_alphabetic)))
}

fn require_none(wrong: Vec<String>) {
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

/// As GitHub makes them.
fn anchors(page: &str) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|next| next.is_alphanumeric() || "-_".contains(*next)).collect()
    };
    prose_and_blocks(page).0.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() {
    let (mut wrong, mut count) = (Vec::new(), 0);
    for (path, page) in pages() {
        let (prose, _) = prose_and_blocks(&page);
        for link in prose.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|it| !it.contains("://"))
        {
            let (file, anchor) = link.split_once('#').map_or((link, None), |(file, anchor)| (file, Some(anchor)));
            let target = fs::read_to_string(if file.is_empty() { path.clone() } else { path.with_file_name(file) });
            let is_there = target.is_ok_and(|page| anchor.is_none_or(|it| anchors(&page).iter().any(|own| own == it)));
            wrong.extend((!is_there).then(|| format!("{}: {link}", path.display())));
            count += 1;
        }
    }
    assert!(count > 100);
    require_none(wrong);
}

#[test]
fn every_flag_is_one_that_its_command_takes_and_every_flag_is_in_the_manual() {
    let help = |command| {
        let output = Command::new(env!("CARGO_BIN_EXE_kptrace")).args([command, "--help"]).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let declared = text.lines().filter(|line| line.trim_start().starts_with('-') && !line.starts_with("        "));
        (command, BTreeSet::from_iter(declared.filter_map(|line| flags(line).next()).map(String::from)))
    };
    let taken = BTreeMap::from(COMMANDS.map(help));
    let mut all: BTreeSet<&str> = taken.values().flatten().map(String::as_str).collect();
    let (mut wrong, mut unnamed) = (Vec::new(), all.clone());
    all.extend(OTHER_FLAGS.split_whitespace());
    for (path, page) in pages() {
        let (prose, blocks) = prose_and_blocks(&page);
        for command in spans(&prose).chain(blocks).flat_map(|text| text.split(['|', '#', ';'])) {
            let mut words = command.split_whitespace();
            let name = if command.contains("kptrace ") {
                words.find(|it| it.ends_with("kptrace")).and(words.next())
            } else {
                words.next()
            };
            let exists = |flag: &&str| match name.and_then(|name| taken.get(name)) {
                Some(own) => own.contains(*flag),
                None => !command.starts_with("--") || all.contains(flag),
            };
            let own = command.split_once("kptrace ").filter(|_| name.is_some_and(|it| taken.contains_key(it)));
            let named = || flags(own.map_or(command, |(_, rest)| rest));
            wrong.extend(
                named().filter(|flag| !exists(flag)).map(|flag| format!("{}: {flag} in `{command}`", path.display())),
            );
            named().for_each(|flag| _ = unnamed.remove(flag));
        }
    }
    wrong.extend(unnamed.iter().filter(|flag| **flag != "--help").map(|flag| format!("no page names {flag}")));
    require_none(wrong);
}

/// Another test requires causes.md to have a row for each code that kptrace has, and for no other.
#[test]
fn every_code_is_one_that_kptrace_has() {
    let [causes, schema] =
        ["causes.md", "schema.json"].map(|it| fs::read_to_string(format!("{ROOT}/docs/{it}")).unwrap());
    let codes = causes.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let known: BTreeSet<_> = codes.chain(schema.split('"')).chain(OTHER_WORDS.split_whitespace()).collect();
    let is_like_code = |word: &&str| {
        word.contains('-')
            && word.split('-').all(|part| !part.is_empty() && part.bytes().all(|it| it.is_ascii_lowercase()))
    };
    let mut wrong = Vec::new();
    for (path, page) in pages() {
        let (prose, blocks) = prose_and_blocks(&page);
        let in_output =
            blocks.iter().flat_map(|line| line.split('[').skip(1)).filter_map(|rest| rest.split([']', ',']).next());
        let unknown = spans(&prose).chain(in_output).filter(is_like_code).filter(|word| !known.contains(word));
        wrong.extend(unknown.map(|word| format!("{}: {word}", path.display())));
    }
    require_none(wrong);
}
