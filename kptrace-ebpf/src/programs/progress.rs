//! Follows a connection's sequence numbers, and decides which of its segments user space must hear of.

use kptrace_ebpf::incident::{Sender, TICK_SHIFT, kind, state};

use crate::{
    kernel,
    parse::{ACK, FIN, SYN},
    segment::Segment,
};

/// In ticks. A loss that one retransmission repairs is over by then.
const PATIENCE: u32 = 280;
/// A burst of segments that are sent again is told once.
const BETWEEN_TELLINGS: u32 = 100;
/// Nothing follows a gap that stays, so each is told at once, but only this often.
const BETWEEN_GAPS: u32 = 1000;

#[inline(always)]
pub fn ticks() -> u32 {
    (kernel::now() >> TICK_SHIFT) as u32
}

#[inline(always)]
fn is_after(later: u32, earlier: u32) -> bool {
    (later.wrapping_sub(earlier) as i32) > 0
}

/// Takes what a segment says of the other end's data. Returns one of [`kind`].
#[inline(never)]
pub fn acknowledge(peer: &mut Sender, segment: &Segment) -> u8 {
    if segment.flags & ACK == 0 {
        return kind::NONE;
    }
    let number = segment.acknowledged;
    if peer.state == state::UNKNOWN {
        (peer.state, peer.next, peer.acknowledged) = (state::FLOWING, number, number);
    }
    if is_after(number, peer.acknowledged) {
        peer.acknowledged = number;
        if is_after(number, peer.next) {
            peer.next = number;
        }
        if peer.pending_size != 0 && !is_after(peer.pending_end, number) {
            (peer.largest_passed, peer.pending_size) = (peer.pending_size, 0);
        }
    }
    let is_closed = segment.window == 0 && segment.flags & SYN == 0;
    let is_over = is_after(number, peer.stuck_at) || peer.state == state::BLOCKED && !is_closed;
    if peer.state != state::FLOWING && is_over {
        peer.state = state::FLOWING;
        if core::mem::take(&mut peer.is_told) == 1 {
            return kind::PROGRESS;
        }
    }
    if !is_closed {
        return kind::NONE;
    }
    if peer.state != state::BLOCKED {
        (peer.state, peer.stuck_at, peer.stuck_since) = (state::BLOCKED, number, ticks());
    }
    tell_if_due(peer, kind::ZERO_WINDOW)
}

/// Takes what a segment says of its sender's own data. Returns one of [`kind`].
#[inline(never)]
pub fn send(own: &mut Sender, segment: &Segment, has_peer_spoken: bool) -> u8 {
    let length = u32::from(segment.length) + u32::from(segment.flags & (SYN | FIN) != 0);
    let (start, end) = (segment.sequence, segment.sequence.wrapping_add(length));
    if own.state == state::UNKNOWN {
        (own.state, own.next, own.acknowledged) = (state::FLOWING, start, start);
    }
    own.time_to_live = segment.time_to_live;
    own.has_finished |= u8::from(segment.flags & FIN != 0);
    let (expected, is_new) = (own.next, is_after(end, own.next));
    if is_new && length != 0 {
        own.next = end;
        if segment.size > own.largest_passed && own.pending_size == 0 {
            (own.pending_size, own.pending_end) = (segment.size, end);
        }
    }
    if segment.length == 0 || segment.flags & SYN != 0 || own.state == state::BLOCKED {
        return kind::NONE;
    }
    if is_new {
        if !is_after(start, expected) || own.state != state::FLOWING {
            return kind::NONE;
        }
        (own.state, own.stuck_at, own.stuck_since) = (state::GAP, expected, ticks());
        if own.stuck_since.wrapping_sub(own.told_at) < BETWEEN_GAPS {
            return kind::NONE;
        }
        (own.is_told, own.told_at) = (1, own.stuck_since);
        return kind::GAP;
    }
    // In a connection that is older than the watch, the first segment that was seen need not be the oldest.
    if !has_peer_spoken && segment.length > 1 && is_after(own.acknowledged, start) {
        own.acknowledged = start;
    }
    // What has been acknowledged is sent again as a keepalive.
    if !is_after(end, own.acknowledged) {
        return kind::NONE;
    }
    // It may get through in smaller pieces.
    own.pending_size = 0;
    if own.state == state::FLOWING {
        (own.stuck_at, own.stuck_since) = (start, ticks());
    } else if is_after(own.stuck_at, start) {
        own.stuck_at = start;
    }
    own.state = state::RETRANSMITTING;
    if start == own.stuck_at { tell_if_due(own, kind::RETRANSMISSION) } else { kind::NONE }
}

#[inline(always)]
fn tell_if_due(sender: &mut Sender, what: u8) -> u8 {
    let now = ticks();
    if now.wrapping_sub(sender.stuck_since) < PATIENCE || now.wrapping_sub(sender.told_at) < BETWEEN_TELLINGS {
        return kind::NONE;
    }
    (sender.is_told, sender.told_at) = (1, now);
    what
}

/// Whether this is the segment whose retransmission has just been told, so that its way out is wanted too.
#[inline(always)]
pub fn was_just_told(sender: &Sender, segment: &Segment) -> bool {
    sender.state == state::RETRANSMITTING
        && sender.is_told == 1
        && segment.sequence == sender.stuck_at
        && ticks().wrapping_sub(sender.told_at) <= 1
}
