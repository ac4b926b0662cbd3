//! The fields of a TCP segment by which its connection is found and followed.

use bytemuck::{Pod, Zeroable};
use kptrace_ebpf::event::Flow;

use crate::{
    admission::mix,
    kernel,
    parse::TCP,
    words::{Copied, InPlace, Words},
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// The hashes of the two addresses, each with its port.
    pub source: u64,
    pub destination: u64,
    pub sequence: u32,
    pub acknowledged: u32,
    /// Of the whole IP packet, and of its data.
    pub size: u16,
    pub length: u16,
    pub window: u16,
    pub flags: u8,
    pub time_to_live: u8,
}

/// Fills `segment` from the IP header at `start`, if TCP follows that with nothing in between.
#[inline(never)]
pub fn read(start: u64, segment: &mut Segment) -> bool {
    match InPlace::is_allowed() {
        true => read_from(&InPlace::at(start), segment),
        false => read_from(&Copied::at(start), segment),
    }
}

#[inline(always)]
fn read_from(words: &impl Words, segment: &mut Segment) -> bool {
    let word = |index| u32::from_be(words.word(index));
    let (source, destination, size, tcp, ip_header);
    if words.byte(0) == 0x45 && words.byte(9) == TCP && word(1) & 0x1fff == 0 {
        (source, destination) = (mix(0, words.word(3)), mix(0, words.word(4)));
        (size, tcp, ip_header) = (word(0) as u16, [word(5), word(6), word(7), word(8)], 20);
        segment.time_to_live = words.byte(8);
    } else if words.byte(0) >> 4 == 6 && words.byte(6) == TCP {
        let hash = |first: usize| hash_ipv6([0, 1, 2, 3].map(|index| words.word(first + index)));
        (source, destination) = (hash(2), hash(6));
        (size, tcp, ip_header) =
            (((word(1) >> 16) as u16).saturating_add(40), [word(10), word(11), word(12), word(13)], 40);
        segment.time_to_live = words.byte(7);
    } else {
        return false;
    }
    (segment.source, segment.destination) = (mix(source, tcp[0] >> 16), mix(destination, tcp[0] & 0xffff));
    (segment.sequence, segment.acknowledged, segment.size) = (tcp[1], tcp[2], size);
    (segment.flags, segment.window) = ((tcp[3] >> 16) as u8, tcp[3] as u16);
    segment.length = size.saturating_sub(ip_header + (tcp[3] >> 28) as u16 * 4);
    true
}

#[inline(always)]
fn hash_ipv6([a, b, c, d]: [u32; 4]) -> u64 {
    mix(mix(mix(mix(0, a), b), c), d)
}

/// Fills the zeroed `flow` from the headers at `start`.
#[inline(never)]
pub fn tuple(start: u64, is_reversed: bool, flow: &mut Flow) {
    flow.version = (kernel::read::<u8>(start, 0) >> 4).into();
    let (first, second) = (u64::from(is_reversed), u64::from(!is_reversed));
    let ports = if flow.version == 4 {
        kernel::copy(&mut flow.source[..4], start + 12 + 4 * first);
        kernel::copy(&mut flow.destination[..4], start + 12 + 4 * second);
        start + 20
    } else {
        kernel::copy(&mut flow.source, start + 8 + 16 * first);
        kernel::copy(&mut flow.destination, start + 8 + 16 * second);
        start + 40
    };
    flow.source_port = u16::from_be(kernel::read(ports + 2 * first, 0));
    flow.destination_port = u16::from_be(kernel::read(ports + 2 * second, 0));
}

/// The hashes of its source and destination, as in a [`Segment`].
#[inline(never)]
pub fn ends(flow: &Flow, hashes: &mut [u64; 2]) {
    let hash = |address: &[u8; 16], port: u16| {
        // SAFETY: A `Flow` is aligned for words, and its addresses come first.
        let words = unsafe { address.as_ptr().cast::<[u32; 4]>().read() };
        mix(if flow.version == 4 { mix(0, words[0]) } else { hash_ipv6(words) }, port.into())
    };
    *hashes = [hash(&flow.source, flow.source_port), hash(&flow.destination, flow.destination_port)];
}

/// The same in both directions. Never 0.
#[inline(always)]
pub fn key(one_end: u64, other_end: u64) -> u64 {
    one_end.wrapping_add(other_end) | 1
}
