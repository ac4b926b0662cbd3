//! The stored recordings, as real data for unit tests.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use model::{
    input::{Input, Start},
    report::{Record, Report},
};
use wire::recording::{
    lines::{Lines, Next},
    reader::Reader,
};

use super::Replay;

/// Made in the lab with format version 1. It stands for users' files, so it is never made again.
pub const VERSION_1: &str = include_str!("../../../../tests/recordings/version-1.kpt");

/// Made in the lab with `watch --all-nodes --write`, and likewise never made again. Each attempt's
/// client has a port from 40001 on.
pub const CLUSTER_1: &str = include_str!("../../../../tests/recordings/cluster-1.kpt");

/// A `watch --all-nodes` while master1's FORWARD drops all. Clients try every node, and web has a pod on each.
pub const SILENT_MASTER: &str = include_str!("../../../../tests/recordings/cluster-silent-master.kpt");

/// A forwarded SYN and a local one, each for an address that does not answer ARP.
pub const NO_ARP: &str = include_str!("../../../../tests/recordings/no-arp.kpt");

/// The attempt of [`CLUSTER_1`] whose client has this port.
pub fn joined(port: u16) -> Arc<Report> {
    closed(&replay(CLUSTER_1).unwrap()).into_iter().find(|report| report.client.port == port).unwrap()
}

pub fn records() -> Vec<Record> {
    replay(VERSION_1).unwrap()
}

pub fn reports() -> Vec<Arc<Report>> {
    closed(&records())
}

pub fn replay(bytes: impl Into<Vec<u8>>) -> anyhow::Result<Vec<Record>> {
    let mut replay = Replay::default();
    replay.add("the file", std::io::Cursor::new(bytes.into()))?;
    let records = replay.by_ref().collect();
    replay.into_result().map(|()| records)
}

pub fn closed(records: &[Record]) -> Vec<Arc<Report>> {
    let report = |record: &Record| if let Record::Closed(report) = record { Some(report.clone()) } else { None };
    records.iter().filter_map(report).collect()
}

/// Each edit removes, repeats or moves a line, or puts `number` into it. The header and the end stay.
pub fn damaged(recording: &str, edits: &[(proptest::sample::Index, i32)], number: &str) -> String {
    let mut lines: Vec<String> = recording.lines().map(String::from).collect();
    for (index, edit) in edits {
        let at = 1 + index.index(lines.len() - 2);
        match edit {
            0 => _ = lines.remove(at),
            1 => lines.insert(at, lines[at].clone()),
            2 => lines.swap(at, at / 2 + 1),
            _ => {
                let runs: Vec<_> =
                    lines[at].split(|it: char| !it.is_ascii_digit()).filter(|run| !run.is_empty()).collect();
                if !runs.is_empty() {
                    lines[at] = lines[at].replacen(&format!(":{}", index.get(&runs)), &format!(":{number}"), 1);
                }
            }
        }
    }
    lines.join("\n")
}

/// Recordings and rule dumps of scenarios, by names such as `silent-master/iptables-nft/watch.kpt`. Those named
/// `default` are of a watch with default flags that evaluates native rules, and the others are the first release's.
/// Those that end in `.recording` have several connections.
pub static SCENARIOS: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let released = include_bytes!("../../../../tests/released/format-1.tar.zst");
    let later = include_bytes!("../../../../tests/recordings/scenarios.tar.zst");
    unpack(released).into_iter().chain(unpack(later)).collect()
});

fn unpack(packed: &[u8]) -> Vec<(String, String)> {
    let mut archive = tar::Archive::new(zstd::Decoder::new(packed).unwrap());
    let file = |entry: tar::Entry<_>| {
        let name = entry.path().unwrap().to_str()?.trim_start_matches("./").strip_prefix("scenario/")?.to_owned();
        let is_wanted = [".kpt", ".recording", ".save"].iter().any(|ending| name.ends_with(ending));
        is_wanted.then(|| (name, std::io::read_to_string(entry).unwrap()))
    };
    archive.entries().unwrap().map(Result::unwrap).filter_map(file).collect()
}

pub fn inputs(recording: &str) -> (Start, Vec<Input>) {
    let (mut reader, start) = Reader::open(Lines::open(std::io::Cursor::new(recording.to_owned())).unwrap()).unwrap();
    let next = || if let Next::Line(input) = reader.read().unwrap() { Some(input) } else { None };
    (start, std::iter::from_fn(next).collect())
}
