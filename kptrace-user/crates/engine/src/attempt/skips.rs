//! Finds the packets that netfilter's programs saw and a tracepoint missed.
//!
//! Some kernels run no tracepoint's program in certain tasks, and count nothing. A timer that interrupts
//! such a task sends a SYN again, or gives up on ARP. IPsec also takes and gives packets between a hook and
//! a device, so a gap counts only where another packet of the attempt shows that there should be none.

use model::{
    event::{Packet, PacketEvent, Place},
    net::{Hook, Namespace},
};

use super::{Attempt, TransmissionEvents};

impl Attempt {
    pub fn skipped_tracepoints(&self, node: Namespace) -> u32 {
        self.forgotten_skips + (0..self.transmissions.len()).map(|index| self.skips_in(index, node)).sum::<u32>()
    }

    pub(super) fn skips_in(&self, index: usize, node: Namespace) -> u32 {
        let transmission = &self.transmissions[index];
        let first = || places(&self.transmissions[0], node, Packet::is_request);
        let syn = || places(transmission, node, Packet::is_request);
        let reply = || places(transmission, node, Packet::is_reply);
        let error = || places(transmission, node, |packet| matches!(packet, Packet::IcmpError(_)));

        let lacks_arrival = syn().next() == Some(&PREROUTING) && first().next() == Some(&Place::Received);
        let lacks_departure = index > 0
            && syn().next_back().is_some_and(|last| {
                first().zip(first().skip(1)).any(|pair| match pair {
                    (Place::Passed(Hook::Postrouting), Place::Sent) => pair.0 == last && !self.has_waited_for_arp(),
                    (Place::Entered(_), Place::Dropped(_)) => pair.0 == last,
                    _ => false,
                })
            });
        // The node frees every packet for which it makes an ICMP error.
        let lacks_drop = error().next() == Some(&Place::Entered(Hook::Output))
            && !syn().any(|place| matches!(place, Place::Dropped(_) | Place::Sent));
        let lacks_replys_arrival = reply().next() == Some(&PREROUTING) && first().any(|place| *place == Place::Sent);
        u32::from(lacks_arrival || lacks_departure || lacks_drop) + u32::from(lacks_replys_arrival)
    }

    fn has_waited_for_arp(&self) -> bool {
        let drops = self.transmissions.iter().flat_map(|it| &it.events).filter_map(PacketEvent::drop);
        drops.filter_map(|drop| drop.reason.as_ref()).any(|reason| reason.starts_with("NEIGH_"))
    }
}

const PREROUTING: Place = Place::Entered(Hook::Prerouting);

fn places(
    transmission: &TransmissionEvents,
    node: Namespace,
    is_wanted: fn(Packet) -> bool,
) -> impl DoubleEndedIterator<Item = &Place> {
    let events = transmission.events.iter();
    events.filter(move |seen| seen.namespace == Some(node) && is_wanted(seen.packet)).map(|seen| &seen.place)
}
