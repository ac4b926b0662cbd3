//! Writes a node's checkup for programs.

use std::io::{self, Write};

use wire::{
    Frozen,
    json::{check, write_record},
};

use super::result::{Checkup, Path, PortResult, Tried};
use crate::commands::ports;

pub fn write(Checkup { state, summary, node, limits, results }: &Checkup, out: &mut dyn Write) -> io::Result<()> {
    write_record(&check::Summary { status: Frozen::from_model(state), summary, node, limits }, out)?;
    results.iter().try_for_each(|result| write_record(&port(result), out))
}

fn port(result: &PortResult) -> check::Port<'_> {
    check::Port {
        protocol: result.protocol.as_ref(),
        port: result.port,
        service: Frozen::from_model(&result.service),
        verdict: Frozen::from_model(&result.verdict),
        paths: result.paths.iter().map(path).collect(),
        endpoints: result.endpoints.iter().map(endpoint).collect(),
        notes: result.notes.iter().map(ports::json::note).collect(),
    }
}

fn endpoint(Tried { endpoint, verdict }: &Tried) -> check::Endpoint {
    let (destination, pod) = (Frozen::from_model(&endpoint.address), Frozen::from_model(&endpoint.pod));
    check::Endpoint { destination, pod, verdict: Frozen::from_model(verdict) }
}

fn path(path: &Path) -> check::Path {
    check::Path {
        is_traced: path.is_traced,
        destination: Frozen::from_model(&path.destination),
        dnat: Frozen::from_model(&path.dnat),
        pod: Frozen::from_model(&path.pod),
        local: Frozen::from_model(&path.local),
        outside: Frozen::from_model(&path.outside),
    }
}
