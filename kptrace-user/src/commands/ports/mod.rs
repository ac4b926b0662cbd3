//! Who owns each port on this node: joins its sockets, its rules and the cluster's Services.
//!
//! [`Survey`] does all the reading. The rest is pure, and turns a survey into [`Role`]s.

mod ephemeral;
mod host_ports;
mod ipvs;
pub mod json;
mod node_ports;
mod notes;
mod own_sockets;
mod role;
mod service_ports;
mod serving;
mod survey;
pub mod table;

use std::ops::RangeInclusive;

pub use node_ports::SYNC_PENDING;
pub use notes::general as general_notes;
pub use role::{Kind, Note, NoteCode, Role};
pub use serving::{Handling, Serving};
pub use survey::Survey;

pub use model::net::Protocol;

/// Every role of the `asked` ports, or if none is asked about, every port that the node itself serves.
pub fn roles(survey: &Survey, asked: &[RangeInclusive<u16>]) -> Vec<Role> {
    let is_asked = |port| asked.iter().any(|range| range.contains(&port));
    let mut roles = node_ports::find(survey);
    roles.extend(host_ports::find(survey));
    roles.extend(own_sockets::find(survey, &roles, is_asked));
    notes::add(survey, &mut roles);
    if !asked.is_empty() {
        roles.retain(|role| asked.iter().any(|range| role.is_in(range)));
        roles.extend(service_ports::find(survey, is_asked));
    }
    let general = general_notes(survey);
    roles.iter_mut().for_each(|role| role.notes.extend(general.iter().cloned()));
    roles.sort_by_key(|role| (role.port, role.kind, role.protocol));
    roles
}
