//! The records of any number of recordings, as one watch of all their nodes would have written them.

use std::{
    collections::VecDeque,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use model::report::Record;
use wire::recording::{cluster, lines::Lines, reader::Reader};

use crate::{
    alignment::Landmarks,
    cluster_source::ClusterSource,
    multi_file::MultiFileReplay,
    node_source::NodeSource,
    player::{Player, Source},
};

#[derive(Default)]
pub struct Replay {
    players: Vec<Player<NodeSource>>,
    /// For each player, its file if that can be read twice.
    paths: Vec<Option<PathBuf>>,
    /// Made once every recording has been added.
    multi_file: Option<MultiFileReplay>,
    cluster: Option<Player<ClusterSource>>,
    ready: VecDeque<Record>,
}

impl Replay {
    /// `-` is standard input.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        if path == Path::new("-") {
            return self.add("standard input", std::io::stdin());
        }
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            bail!("cannot replay {}: it is a directory", path.display());
        }
        self.add(&path.display().to_string(), file)?;
        if let Some(last) = self.paths.last_mut().filter(|_| kind.is_file()) {
            *last = Some(path.into());
        }
        Ok(())
    }

    pub fn add(&mut self, name: &str, source: impl Read + Send + 'static) -> Result<()> {
        let refusal = || format!("cannot replay {name}");
        let lines = Lines::open(source).with_context(refusal)?;
        let is_of_cluster = lines.has_format(cluster::FORMAT);
        if let Some(whole) = self.cluster.as_ref().map(|it| &*it.name).or(is_of_cluster.then_some(name))
            && (self.cluster.is_some() || !self.players.is_empty())
        {
            bail!("{whole} was made with --node or --all-nodes and is merged already, so replay it alone");
        }
        if is_of_cluster {
            self.cluster =
                Some(Player::new(name, ClusterSource::new(cluster::Reader::open(lines).with_context(refusal)?)));
            return Ok(());
        }
        let (reader, start) = Reader::open(lines).with_context(refusal)?;
        if let Some(twin) =
            self.players.iter().find(|other| other.source.node() == start.node && other.source.run == start.run)
        {
            bail!("{} and {name} are the same recording", twin.name);
        }
        self.players.push(Player::new(name, NodeSource::new(reader, start)));
        self.paths.push(None);
        Ok(())
    }

    pub fn is_of_one_node(&self) -> bool {
        self.players.len() == 1
    }

    /// Reads no further, so that only the last words on what is open are still to come.
    pub fn stop(&mut self) {
        self.players.iter_mut().for_each(Player::stop);
        self.cluster.iter_mut().for_each(Player::stop);
    }

    /// Fails if a file was damaged. What came before the damage has been replayed.
    pub fn into_result(self) -> Result<()> {
        let damage = self.players.into_iter().find_map(|player| player.damage);
        damage.or(self.cluster.and_then(|cluster| cluster.damage)).map_or(Ok(()), Err)
    }
}

impl Iterator for Replay {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        match (&mut self.cluster, &mut self.players[..]) {
            (Some(cluster), _) => return cluster.next_record(),
            (None, [only]) => return only.next_record(),
            (None, players) if self.ready.is_empty() => {
                let marks = || self.paths.iter().map(|path| landmarks(path.as_deref()).unwrap_or_default());
                let make = || MultiFileReplay::new(players, &marks().collect::<Vec<_>>());
                self.ready.extend(self.multi_file.get_or_insert_with(make).next_records(players));
            }
            (None, _) => {}
        }
        self.ready.pop_front()
    }
}

fn landmarks(path: Option<&Path>) -> Option<Landmarks> {
    let (reader, start) = Reader::open(Lines::open(File::open(path?).ok()?).ok()?).ok()?;
    Some(Landmarks::read(reader, &start))
}
