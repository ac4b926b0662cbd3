//! The tc filters and tcx programs of a device.

use std::io;

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use model::facts::node::Classifier;
use netlink_bindings::tc::{OptionsMsg, Request, Tcmsg};

use super::links;
use crate::netlink::{self, Socket};

const INGRESS: u32 = 0xffff_fff2;
const EGRESS: u32 = 0xffff_fff3;

pub fn read(socket: &mut Socket, device: u32) -> io::Result<Vec<Classifier>> {
    let link = links::read(socket)?.into_iter().find(|link| link.index == device).ok_or(io::ErrorKind::NotFound)?;
    let mut found: Vec<Classifier> = Vec::new();
    for (is_ingress, parent, side) in [(true, INGRESS, TcAttachType::Ingress), (false, EGRESS, TcAttachType::Egress)] {
        // Kernels before 6.6 have no tcx, and refuse the question.
        for program in SchedClassifier::query_tcx(&link.name, side).map(|(_, programs)| programs).unwrap_or_default() {
            found.push(Classifier {
                is_ingress,
                kind: "tcx".into(),
                program: Some(describe(&program)),
                preference: None,
            });
        }
        let request =
            Request::new().op_gettfilter_dump(&Tcmsg { ifindex: device as i32, parent, ..Default::default() });
        let filters = netlink::dump(socket, &request, |(header, attributes)| {
            let kind = netlink::name(attributes.get_kind().ok()?).into();
            let program = match attributes.get_options() {
                Ok(OptionsMsg::Bpf(bpf)) => {
                    bpf.get_id().map(program_name).or(bpf.get_name().map(|name| netlink::name(name).into())).ok()
                }
                _ => None,
            };
            Some(Classifier { is_ingress, kind, program, preference: Some((header.info >> 16) as u16) })
        })?;
        // One filter is listed in several messages, of which a later one names its program.
        for filter in filters {
            found.retain(|known| {
                (known.is_ingress, known.preference) != (is_ingress, filter.preference) || known.program.is_some()
            });
            found.push(filter);
        }
    }
    Ok(found)
}

pub fn program_name(id: u32) -> String {
    aya::programs::loaded_programs()
        .flatten()
        .find(|program| program.id() == id)
        .map_or_else(|| format!("#{id}"), |program| describe(&program))
}

fn describe(program: &ProgramInfo) -> String {
    format!("{} #{}", model::text::from_c(program.name()), program.id()).trim_start().into()
}
