//! Finds other network namespaces, and whether they are wired to the node.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use model::{
    facts::node::{Link, WiredPod, Wiring},
    net::Namespace,
};
use netlink_bindings::traits::{NetlinkRequest, Protocol};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{links, processes};
use crate::netlink::{self, Attributes, Socket, Writer};

pub const OWN: &str = "/proc/thread-self/ns/net";

/// Where container runtimes and `ip netns` keep namespaces.
const DIRECTORIES: [&str; 2] = ["/run/netns", "/run/docker/netns"];

pub fn at(path: impl AsRef<Path>) -> io::Result<Namespace> {
    Ok(Namespace(fs::metadata(path)?.ino() as u32))
}

/// The files that hold the namespaces which kptrace can see. Many hold the same.
fn paths() -> impl Iterator<Item = String> {
    let named = DIRECTORIES.iter().flat_map(|directory| fs::read_dir(directory).into_iter().flatten().flatten());
    named
        .map(|entry| entry.path().display().to_string())
        .chain(processes::ids().map(|pid| format!("/proc/{pid}/ns/net")))
}

fn open(namespace: Namespace) -> Option<(String, File)> {
    let path = paths().find(|path| at(path).is_ok_and(|found| found == namespace))?;
    File::open(&path).ok().map(|file| (path, file))
}

/// Runs `read` inside another namespace.
pub fn read_in<T: Send>(namespace: Namespace, read: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    enter(&open(namespace).ok_or(io::ErrorKind::NotFound)?.1, read)
}

/// A namespace belongs to a thread, so a short-lived one leaves the rest of kptrace where it is.
pub(super) fn enter<T: Send>(namespace: &File, read: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let inside = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        read()
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|_| Err(io::Error::other("the reader crashed")))
}

pub fn wiring(socket: &mut Socket, namespace: Namespace) -> io::Result<Option<Wiring>> {
    let Some((path, file)) = open(namespace) else { return Ok(None) };
    // Listing the devices makes the kernel give each peer's namespace an id.
    let links = links::read(socket)?;
    Ok(wired(socket, &links, path, &file)?.map(|pod| pod.wiring))
}

/// One that ends meanwhile is left out.
pub fn wired_pods(socket: &mut Socket) -> io::Result<Vec<WiredPod>> {
    let (links, mut seen) = (links::read(socket)?, HashSet::from([at(OWN)?]));
    let distinct = paths().filter(|path| at(path).is_ok_and(|namespace| seen.insert(namespace)));
    let pods = distinct.filter_map(|path| wired(socket, &links, path.clone(), &File::open(path).ok()?).ok()?);
    Ok(pods.filter(|pod| !pod.wiring.is_uplink).collect())
}

fn wired(socket: &mut Socket, links: &[Link], path: String, file: &File) -> io::Result<Option<WiredPod>> {
    let id = netlink::dump(socket, &IdRequest::new(file), |reply| reply.u32(IdRequest::NETNSA_NSID))?
        .first()
        .map(|id| *id as i32);
    let Some(link) = links.iter().find(|link| id.is_some() && link.peer_namespace == id) else { return Ok(None) };
    let wiring = Wiring {
        addresses: enter(file, || links::addresses(&mut Socket::new()))?
            .into_iter()
            .map(|(_, address)| address.addr())
            .collect(),
        is_uplink: !link.leads_to_pod(),
        path,
    };
    Ok(Some(WiredPod { device: link.index, wiring }))
}

/// `RTM_GETNSID`, which the bindings lack.
struct IdRequest(Vec<u8>);

impl IdRequest {
    const HEADER: usize = 4;
    const NETNSA_NSID: u16 = 1;
    const NETNSA_FD: u16 = 3;

    fn new(namespace: &File) -> Self {
        let mut payload = vec![0; Self::HEADER];
        Writer(&mut payload).bytes(Self::NETNSA_FD, &namespace.as_raw_fd().to_ne_bytes());
        Self(payload)
    }
}

impl NetlinkRequest for IdRequest {
    type ReplyType<'a> = Attributes<'a>;

    fn protocol(&self) -> Protocol {
        Protocol::Raw { protonum: libc::NETLINK_ROUTE as u16, request_type: libc::RTM_GETNSID }
    }

    fn flags(&self) -> u16 {
        0
    }

    fn payload(&self) -> &[u8] {
        &self.0
    }

    fn decode_reply(reply: &[u8]) -> Attributes<'_> {
        Attributes(reply.get(Self::HEADER..).unwrap_or_default())
    }
}
