//! Says who sent a reset, and why. It needs no facts, since most resets are an application's own doing.

use model::{
    incident::Incident,
    report::{Direction, Note, NoteCode},
};

pub fn note(reset: &Incident) -> Note {
    let end = if reset.direction == Direction::Request { "client" } else { "server" };
    let (own, usual) = (reset.segment.time_to_live, reset.sender.time_to_live);
    // Routes of different lengths may be in use, and a kernel's reset may start from another value than its socket's.
    let is_from_elsewhere = !reset.is_locally_made() && usual != 0 && own.abs_diff(usual) > 2;
    let summary = match reset.segment.acknowledged {
        _ if is_from_elsewhere => format!(
            "The connection was reset in the {end}'s name. The reset's TTL is {own} and the {end}'s is {usual}, so it most likely \
             comes from something beyond this node, such as a firewall or a load balancer."
        ),
        Some(_) => format!(
            "The {end}'s application reset the connection: it aborted it, or closed it with data unread. Health checkers often do."
        ),
        None if reset.is_locally_made() => {
            format!("This node's kernel reset the connection as its {end}, since it no longer has a socket for it.")
        }
        None => format!(
            "The connection was reset from the {end}'s side, in answer to a segment. Most likely its kernel no longer has a socket \
             for it, as after a close or a restart. A firewall's reset looks the same."
        ),
    };
    Note { code: NoteCode::Reset, summary }
}
