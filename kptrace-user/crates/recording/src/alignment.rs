//! Sets the clocks of several recordings by the SYNs that one saw leave and another saw arrive.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use engine::merge::Timing;
use jiff::SignedDuration;
use model::{
    event::{Packet, PacketEvent, Place},
    input::{Input, Start},
    time::Moment,
};
use wire::recording::{lines::Next, reader::Reader};

/// Those with the least hashes are kept, so that every recording keeps the same ones.
const MAX_SYNS: usize = 32_768;
/// Packet events closer than this are of one transmission.
const TRANSIT_TIME: Duration = Duration::from_millis(50);

/// The SYNs that left a node and those that came to it, by a hash of their sequence number and tuple.
#[derive(Default)]
pub struct Landmarks {
    sent: BTreeMap<u64, SynTimes>,
    received: BTreeMap<u64, SynTimes>,
    is_whole: bool,
}

struct SynTimes {
    /// In nanoseconds of the node's wall clock.
    first: i128,
    last: Moment,
    count: u32,
}

impl Landmarks {
    pub fn read(mut reader: Reader, start: &Start) -> Self {
        let mut marks = Self { is_whole: true, ..Self::default() };
        while let Ok(Next::Line(input)) = reader.read() {
            match input {
                Input::Packet(seen) => marks.add(&seen, start),
                Input::Handshake(handshake) => handshake.events().for_each(|seen| marks.add(&seen, start)),
                _ => {}
            }
        }
        marks
    }

    fn add(&mut self, seen: &PacketEvent, start: &Start) {
        let table = match seen.place {
            _ if seen.packet != Packet::Syn || seen.namespace != Some(start.namespace) => return,
            Place::Sent => &mut self.sent,
            Place::Received => &mut self.received,
            _ => return,
        };
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((seen.sequence, seen.tuple));
        let first = start.clock.timestamp(seen.time).as_nanosecond();
        let times = table.entry(key).or_insert(SynTimes { first, last: seen.time, count: 1 });
        times.count += u32::from(seen.time.since(std::mem::replace(&mut times.last, seen.time)) > TRANSIT_TIME);
        if table.len() > MAX_SYNS {
            table.pop_last();
            self.is_whole = false;
        }
    }

    /// How far the other's clock is behind this one's, and whether that is exact.
    fn lead_over(&self, other: &Self) -> Option<(i128, bool)> {
        let pairs = [(&self.sent, &other.received), (&self.received, &other.sent)];
        let shared =
            pairs.iter().flat_map(|(own, others)| own.iter().filter_map(|(key, it)| Some((it, others.get(key)?))));
        // If one saw more transmissions than the other, their first ones may not be the same.
        let (exact, rough): (Vec<_>, Vec<_>) = shared.partition(|(own, other)| own.count == other.count);
        let is_exact = !exact.is_empty();
        let mut leads: Vec<_> =
            if is_exact { exact } else { rough }.iter().map(|(own, other)| own.first - other.first).collect();
        leads.sort_unstable();
        Some((*leads.get(leads.len() / 2)?, is_exact))
    }
}

/// What to add to each recording's times. Those that share no SYN with the others keep their own.
pub fn shifts(all: &[Landmarks]) -> Vec<(SignedDuration, Timing)> {
    let mut found: Vec<Option<(i128, Timing)>> = vec![None; all.len()];
    let mut has_measured_group = false;
    for root in 0..all.len() {
        if found[root].is_some() {
            continue;
        }
        // The clocks of two groups are each consistent, but only assumed to agree with one another.
        let best = if has_measured_group { Timing::Assumed } else { Timing::Measured };
        found[root] = Some((0, best));
        let (mut group, mut next) = (vec![root], 0);
        while let Some(&known) = group.get(next) {
            next += 1;
            for other in 0..all.len() {
                if let (Some((shift, timing)), None) = (found[known], found[other])
                    && let Some((lead, is_exact)) = all[known].lead_over(&all[other])
                {
                    found[other] = Some((shift + lead, if is_exact { timing } else { Timing::Unknown }));
                    group.push(other);
                }
            }
        }
        if group.len() == 1 {
            let is_sure_to_share_nothing = all.iter().all(|marks| marks.is_whole);
            found[root] = Some((0, if is_sure_to_share_nothing { Timing::Assumed } else { Timing::Unknown }));
        }
        has_measured_group |= group.len() > 1;
    }
    let shift = |nanoseconds| SignedDuration::from_nanos(i64::try_from(nanoseconds).unwrap_or(0));
    found.into_iter().flatten().map(|(nanoseconds, timing)| (shift(nanoseconds), timing)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: i128 = 1_000_000_000;

    /// Each SYN is its key, its time and how many transmissions were seen.
    fn marks(sent: &[(u64, i128, u32)], received: &[(u64, i128, u32)]) -> Landmarks {
        let table = |syns: &[(u64, i128, u32)]| {
            syns.iter().map(|&(key, first, count)| (key, SynTimes { first, last: Moment(0), count })).collect()
        };
        Landmarks { sent: table(sent), received: table(received), is_whole: true }
    }

    fn timings(all: &[Landmarks]) -> Vec<Timing> {
        shifts(all).into_iter().map(|(_, timing)| timing).collect()
    }

    #[test]
    fn what_cannot_be_measured_is_not_called_so() {
        let sender = || marks(&[(1, 0, 3)], &[]);
        assert_eq!(timings(&[sender(), marks(&[], &[(2, 0, 3)])]), [Timing::Assumed; 2]);
        assert_eq!(timings(&[sender(), marks(&[], &[(1, 3 * SECOND, 1)])])[1], Timing::Unknown);
        assert_eq!(timings(&[sender(), Landmarks::default()]), [Timing::Unknown; 2]);
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn any_skew_is_undone_along_a_chain(second in -1i64 << 58..1 << 58, third in -1i64 << 58..1 << 58) {
            let [second, third] = [second, third].map(i128::from);
            let all = [
                marks(&[(1, SECOND, 1), (2, 2 * SECOND, 4)], &[]),
                marks(&[], &[(3, third + 3 * SECOND, 1)]),
                marks(&[(3, second + 3 * SECOND, 1)], &[(1, second + SECOND, 1), (2, second + 9 * SECOND, 1)]),
            ];
            let found: Vec<_> = shifts(&all).into_iter().map(|(shift, timing)| (shift.as_nanos(), timing)).collect();
            prop_assert_eq!(found, [0, -third, -second].map(|shift| (shift, Timing::Measured)));
        }
    }
}
