//! Runs `replay` and `explain` again on each stored recording and rule dump.

use std::{collections::BTreeSet, fs, path::Path, thread};

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    STORED,
    compare::{Difference, differences},
    kptrace, stored,
};

/// One command, and what the first release made of it.
#[derive(Deserialize)]
struct Case {
    /// The file that holds its output. The command runs in that file's directory.
    output: String,
    arguments: Vec<String>,
    status: i32,
}

/// A difference that is meant, because the first release was wrong.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Correction {
    why: String,
    /// Each is a part of the names of the outputs that it applies to.
    outputs: Vec<String>,
    /// The end of its path, which ECS and OCSF start in their own ways.
    field: String,
    was: Value,
    now: Value,
}

const VERDICTS: [&str; 4] = ["WOULD PASS", "WOULD DROP", "WOULD REFUSE", "MAY "];

fn unpack() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let file = fs::File::open(Path::new(STORED).join("format-1.tar.zst")).unwrap();
    tar::Archive::new(zstd::Decoder::new(file).unwrap()).unpack(&directory).unwrap();
    directory
}

fn lines<T: for<'a> Deserialize<'a>>(text: &str) -> Vec<T> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))).collect()
}

#[test]
fn every_stored_file_gives_what_it_gave() {
    let directory = unpack();
    let cases: Vec<Case> = lines(&fs::read_to_string(directory.path().join("cases.jsonl")).unwrap());
    assert_eq!(cases.len(), 1872);
    assert_eq!(kinds_of_fact(directory.path(), &cases).len(), 27);

    let share = cases.len().div_ceil(thread::available_parallelism().unwrap().get());
    let run_all = |cases: &[Case]| -> Vec<(String, Difference)> {
        let run = |case: &Case| case.run(directory.path()).into_iter().map(|it| (case.output.clone(), it)).collect();
        cases.iter().flat_map::<Vec<_>, _>(run).collect()
    };
    let mut found: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = cases.chunks(share).map(|cases| scope.spawn(|| run_all(cases))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    for Correction { why, outputs, field, was, now } in
        serde_json::from_str::<Vec<_>>(&stored("corrections.json")).unwrap()
    {
        let is_meant = |it: &Difference| it.field.ends_with(&field) && it.was == was && it.now == now;
        for output in outputs {
            let removed =
                found.extract_if(.., |(name, difference)| name.contains(&output) && is_meant(difference)).count();
            assert!(removed > 0, "{output} lacks its correction: {why}");
        }
    }
    let words: Vec<_> =
        found.iter().map(|(name, it)| format!("{name}: {} was {}, is {}", it.field, it.was, it.now)).collect();
    assert!(words.is_empty(), "{} differences:\n{}", words.len(), words.join("\n"));
}

fn kinds_of_fact(directory: &Path, cases: &[Case]) -> BTreeSet<String> {
    let mut kinds = BTreeSet::new();
    for case in cases.iter().filter(|case| case.arguments[0] == "replay") {
        let recording = fs::read_to_string(directory.join(&case.output).with_file_name(&case.arguments[1])).unwrap();
        let kind = |line: &str| Some(line.strip_prefix(r#"{"fact":{"query":{""#)?.split('"').next()?.to_owned());
        kinds.extend(recording.lines().filter_map(kind));
    }
    kinds
}

impl Case {
    fn run(&self, directory: &Path) -> Vec<Difference> {
        let path = directory.join(&self.output);
        let (released, output) = (fs::read_to_string(&path).unwrap(), kptrace(path.parent().unwrap(), &self.arguments));
        let today = String::from_utf8(output.stdout).unwrap();
        let differ = |field: &str, was: Value, now: Value| {
            Vec::from_iter((was != now).then(|| Difference { field: field.into(), was, now }))
        };
        if output.status.code() != Some(self.status) {
            return differ("exit status", self.status.into(), output.status.code().into());
        }
        if self.output.ends_with(".txt") {
            return differ("verdicts", verdicts(&released), verdicts(&today));
        }
        let (released, mut today): (Vec<Value>, Vec<Value>) = (lines(&released), lines(&today));
        today.retain(|new| {
            status_kind(new).is_none() || released.iter().any(|old| status_kind(old) == status_kind(new))
        });
        if released.len() != today.len() {
            return differ("records", released.len().into(), today.len().into());
        }
        // A prediction is dated when it is made.
        let unstable: &[&str] = if self.arguments[0] == "explain" { &["time"] } else { &["version"] };
        released.iter().zip(&today).flat_map(|(old, new)| differences(old, new, unstable)).collect()
    }
}

/// A status of another kind is an addition.
fn status_kind(record: &Value) -> Option<&str> {
    record["event"].as_str()
}

fn verdicts(text: &str) -> Value {
    text.lines().filter_map(|line| VERDICTS.into_iter().find(|verdict| line.starts_with(verdict))).collect()
}
