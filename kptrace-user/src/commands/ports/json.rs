//! Shows roles to programs.

use std::io::{self, Write};

use wire::{
    Frozen,
    json::{ports, write_record},
};

use super::{Note, Role, Serving};

pub fn write(roles: &[Role], node: &str, out: &mut dyn Write) -> io::Result<()> {
    roles.iter().try_for_each(|role| write_record(&port(role, node), out))
}

fn port<'a>(role: &'a Role, node: &'a str) -> ports::Port<'a> {
    ports::Port {
        node,
        protocol: role.protocol.as_ref(),
        port: role.port,
        last_port: role.last_port,
        kind: role.kind.as_ref(),
        service: Frozen::from_model(&role.service),
        listener: Frozen::from_model(&role.listener),
        addresses: &role.addresses,
        families: Frozen::from_model(&role.families),
        service_port: role.service_port,
        target_port: role.target_port,
        node_port: role.node_port,
        endpoints: Frozen::from_model(&role.endpoints),
        serving: role.serving.iter().map(serving).collect(),
        target: Frozen::from_model(&role.target),
        summary: &role.summary,
        notes: role.notes.iter().map(note).collect(),
    }
}

fn serving(Serving { family, handling, addresses, .. }: &Serving) -> ports::Serving<'_> {
    ports::Serving { family: Frozen::from_model(family), handling: handling.as_ref(), addresses }
}

pub fn note(Note { code, summary, command }: &Note) -> ports::Note<'_> {
    ports::Note { code: code.as_ref(), summary, command: command.as_deref() }
}
