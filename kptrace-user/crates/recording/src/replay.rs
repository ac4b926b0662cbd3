//! The records of any number of recordings, as one watch of all their nodes would have written them.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use model::report::Record;
use smol_str::SmolStr;
use wire::recording::{cluster, flight, lines::Lines, reader::Reader};

use crate::{
    alignment::Landmarks,
    cluster_source::ClusterSource,
    flight::{FlightSource, pieces},
    multi_file::MultiFileReplay,
    node_source::NodeSource,
    player::{Player, Source},
};

#[derive(Default)]
pub struct Replay {
    players: Vec<Player>,
    /// For each player of a node's observations, its file if that can be read twice.
    paths: Vec<Option<PathBuf>>,
    /// The names of those recordings, by their nodes and runs.
    runs: HashMap<(SmolStr, SmolStr), String>,
    /// By the machine that made them and whether it watched a cluster. Each gets a player once all its pieces are there.
    flights: BTreeMap<(SmolStr, bool), (String, FlightSource)>,
    /// The name of a recording that is of a cluster.
    merged: Option<String>,
    /// Made once every recording has been added.
    multi_file: Option<MultiFileReplay>,
    ready: VecDeque<Record>,
}

impl Replay {
    /// `-` is standard input. The name that was given to `--write` stands for the pieces of a flight recording.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        if path == Path::new("-") {
            return self.add("standard input", std::io::stdin());
        }
        let pieces = if path.exists() { BTreeMap::new() } else { pieces::list(path) };
        if !pieces.is_empty() {
            // A crash can leave the last one empty.
            let has_data = |piece: &&PathBuf| pieces.len() == 1 || piece.metadata().is_ok_and(|it| it.len() > 0);
            return pieces.values().filter(has_data).try_for_each(|piece| self.add_file(piece));
        }
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (kind, before) = (file.metadata()?.file_type(), self.paths.len());
        if kind.is_dir() {
            bail!("cannot replay {}: it is a directory", path.display());
        }
        self.add(&path.display().to_string(), file)?;
        if let Some(own) = self.paths.get_mut(before).filter(|_| kind.is_file()) {
            *own = Some(path.into());
        }
        Ok(())
    }

    pub fn add(&mut self, name: &str, source: impl Read + Send + 'static) -> Result<()> {
        let refusal = || format!("cannot replay {name}");
        let lines = Lines::open(source).with_context(refusal)?;
        let is_of_cluster = if lines.has_format(cluster::FORMAT) {
            let source = ClusterSource::new(cluster::Reader::open(lines).with_context(refusal)?);
            self.players.push(Player::new(name, source));
            true
        } else if lines.has_format(flight::FORMAT) {
            let reader = flight::Reader::open(lines).with_context(refusal)?;
            let (node, is_of_cluster) = (reader.header.node.clone(), reader.header.is_of_cluster);
            let new = || (name.into(), FlightSource::new(node.clone()));
            self.flights.entry((node.clone(), is_of_cluster)).or_insert_with(new).1.add(name, reader)?;
            is_of_cluster
        } else {
            let (reader, start) = Reader::open(lines).with_context(refusal)?;
            if let Some(twin) = self.runs.insert((start.node.clone(), start.run.clone()), name.into()) {
                bail!("{twin} and {name} are the same recording");
            }
            self.players.push(Player::new(name, NodeSource::new(reader, start)));
            self.paths.push(None);
            false
        };
        self.merged = self.merged.take().or(is_of_cluster.then(|| name.into()));
        match &self.merged {
            Some(whole) if self.sources() > 1 => {
                bail!("{whole} was made with --node or --all-nodes and is merged already, so replay it alone")
            }
            _ => Ok(()),
        }
    }

    fn sources(&self) -> usize {
        self.players.len() + self.flights.len()
    }

    pub fn is_of_one_node(&self) -> bool {
        self.sources() == 1 && self.merged.is_none()
    }

    /// When the earliest began. It must be asked before any record is.
    pub fn start(&self) -> Option<Timestamp> {
        let of_flights = self.flights.values().map(|(_, source)| source.time());
        self.players.iter().map(|player| player.source.time()).chain(of_flights).min()
    }

    /// Reads no further, so that only the last words on what is open are still to come.
    pub fn stop(&mut self) {
        self.players.iter_mut().for_each(Player::stop);
    }

    /// Fails if a file was damaged. What came before the damage has been replayed.
    pub fn into_result(self) -> Result<()> {
        self.players.into_iter().find_map(|player| player.damage).map_or(Ok(()), Err)
    }
}

impl Iterator for Replay {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        while let Some((_, (name, source))) = self.flights.pop_first() {
            self.players.push(Player::new(&name, source));
            self.paths.push(None);
        }
        match &mut self.players[..] {
            [only] => return only.next_record(),
            players if self.ready.is_empty() => {
                let marks = || self.paths.iter().map(|path| landmarks(path.as_deref()).unwrap_or_default());
                let make = || MultiFileReplay::new(players, &marks().collect::<Vec<_>>());
                self.ready.extend(self.multi_file.get_or_insert_with(make).next_records(players));
            }
            _ => {}
        }
        self.ready.pop_front()
    }
}

fn landmarks(path: Option<&Path>) -> Option<Landmarks> {
    let (reader, start) = Reader::open(Lines::open(File::open(path?).ok()?).ok()?).ok()?;
    Some(Landmarks::read(reader, &start))
}
