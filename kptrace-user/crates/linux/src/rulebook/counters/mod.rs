//! Follows the packet counters of the rules that drop or reject.
//!
//! To show that a counter rose at a drop, it must have been read before the drop too. So all of them
//! are read now and then, and the one that is asked about is read again. Of a rule without a counter, that
//! still shows whether it stood in its place at the time.

mod nft;

use std::{collections::HashMap, io, time::Duration};

use model::{
    facts::{
        counter::{Counter, RulePlace},
        rules::{Backend, TableId},
    },
    net::Family,
    time::Moment,
};
use rules::owner::kube_proxy;

use super::{
    legacy::{
        self,
        entries::{Blob, Place},
    },
    pace,
};
use crate::netlink::Socket;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// A sweep rests this many times as long as it kept a processor busy, if that is longer.
const REST: u32 = 200;
const MAX_RISES: usize = 16;

/// One counter, as the kernel gave it.
struct Reading {
    place: RulePlace,
    /// It differs if another rule has taken the place, or the rule was written again.
    identity: u64,
    /// `None` if the rule has no counter.
    packets: Option<u64>,
    /// A generation of nftables, and the rule's handle in it.
    handle: Option<(u32, u64)>,
}

pub struct Counters {
    socket: Socket,
    known: HashMap<RulePlace, History>,
    next_sweep: Moment,
}

struct History {
    identity: u64,
    packets: Option<u64>,
    handle: Option<(u32, u64)>,
    counter: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        Self { socket: Socket::new(), known: HashMap::new(), next_sweep: Moment::default() }
    }
}

impl Counters {
    /// Reads them all if that is due, and returns when it next is.
    pub fn sweep(&mut self) -> Moment {
        let started = host::now();
        if started >= self.next_sweep {
            let ((), cost) = pace::measure(|| {
                let tables = nft::tables(&mut self.socket)
                    .unwrap_or_default()
                    .into_iter()
                    .chain(Family::BOTH.into_iter().flat_map(legacy::tables));
                // Nearly all of kube-proxy's rules are in these, where nothing both drops and counts.
                for table in tables.filter(|table| !["nat", kube_proxy::TABLE].contains(&table.name.as_str())) {
                    _ = self.read(&table, None).inspect_err(|error| log::debug!("cannot read counters: {error}"));
                }
                self.known.retain(|_, history| history.counter.until >= started);
            });
            self.next_sweep = host::now() + SWEEP_INTERVAL.max(cost * REST);
        }
        self.next_sweep
    }

    /// `None` if no rule that drops stands there now.
    pub fn of(&mut self, place: &RulePlace) -> io::Result<Option<Counter>> {
        let started = host::now();
        // A chain may have thousands of rules, so one is read alone for as long as none has moved.
        let known = self.known.get(place).and_then(|history| Some((history.identity, history.handle?)));
        match known
            .and_then(|(identity, handle)| Some((identity, handle, nft::read_one(&mut self.socket, place, handle)?)))
        {
            Some((identity, handle, packets)) => {
                self.add(
                    Reading { place: place.clone(), identity, packets, handle: Some(handle) },
                    started,
                    host::now(),
                );
            }
            None => self.read(&place.chain.table, Some(&place.chain.name))?,
        }
        Ok(self.known.get(place).map(|history| history.counter.clone()).filter(|counter| counter.until >= started))
    }

    fn read(&mut self, table: &TableId, chain: Option<&str>) -> io::Result<()> {
        let started = host::now();
        let readings = match table.backend {
            Backend::IptablesLegacy => read_legacy(table)?,
            _ => nft::read(&mut self.socket, table, chain)?,
        };
        let ended = host::now();
        readings.into_iter().for_each(|reading| self.add(reading, started, ended));
        Ok(())
    }

    /// The reading was taken at some time between `started` and `ended`.
    fn add(&mut self, Reading { place, identity, packets, handle }: Reading, started: Moment, ended: Moment) {
        let is_continued = |history: &&mut History| history.identity == identity && history.packets <= packets;
        let Some(history) = self.known.get_mut(&place).filter(is_continued) else {
            let counter = Counter { since: ended, until: started, rises: Vec::new(), is_absent: packets.is_none() };
            self.known.insert(place, History { identity, packets, handle, counter });
            return;
        };
        history.handle = handle;
        let Counter { since, until, rises, .. } = &mut history.counter;
        if std::mem::replace(&mut history.packets, packets) < packets {
            match rises.last_mut() {
                Some((_, end)) if *end >= *until => *end = ended,
                _ => rises.push((*until, ended)),
            }
        }
        if rises.len() > MAX_RISES {
            *since = rises.remove(0).1;
        }
        *until = started;
    }
}

fn read_legacy(table: &TableId) -> io::Result<Vec<Reading>> {
    let blob = Blob::read(table)?;
    let readings = blob.entries()?.into_iter().filter(|entry| entry.stops()).map(|entry| {
        let position = if let Place::Rule(position) = entry.place { Some(position) } else { None };
        let place = RulePlace { chain: table.chain(&entry.chain), position };
        Reading { place, identity: entry.identity(), packets: Some(entry.packets), handle: None }
    });
    Ok(readings.collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::facts::counter::Count;

    /// Each reading is an identity and a count, and they are taken at the moments 0, 10, 20 and so on.
    fn count_at(moment: u64, readings: &[(u64, u64)]) -> Count {
        let chain = TableId::new(Backend::IptablesNft, Family::Ipv4, "filter").chain("INPUT");
        let (place, mut counters) = (RulePlace { chain, position: Some(1) }, Counters::default());
        for (at, &(identity, packets)) in (0..).step_by(10).zip(readings) {
            counters.add(
                Reading { place: place.clone(), identity, packets: Some(packets), handle: None },
                Moment(at),
                Moment(at + 1),
            );
        }
        counters.known[&place].counter.between(Moment(moment), Moment(moment))
    }

    #[test]
    fn a_rise_counts_only_between_the_readings_around_it() {
        let readings = [(1, 7), (1, 7), (1, 8), (1, 9), (1, 9)];
        let counts = [5, 15, 25, 35, 45].map(|moment| count_at(moment, &readings));
        assert_eq!(counts, [Count::StayedTheSame, Count::Rose, Count::Rose, Count::StayedTheSame, Count::NotCovered]);
    }

    #[test]
    fn a_rule_that_was_replaced_or_zeroed_says_nothing_of_the_time_before() {
        assert_eq!(count_at(5, &[(1, 7), (2, 100)]), Count::NotCovered);
        assert_eq!(count_at(5, &[(1, 7), (1, 0), (1, 3)]), Count::NotCovered);
        assert_eq!(count_at(15, &[(1, 7), (1, 0), (1, 3)]), Count::Rose);
    }

    #[test]
    fn a_rise_that_has_been_forgotten_is_not_denied() {
        let readings: Vec<_> = (0..4 * MAX_RISES as u64).map(|index| (1, index.div_ceil(2))).collect();
        assert_eq!(count_at(5, &readings[..4]), Count::Rose);
        assert_eq!(count_at(5, &readings), Count::NotCovered);
    }
}
