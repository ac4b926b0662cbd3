//! Makes frames, and puts them on a device.

use std::{ffi::CString, net::IpAddr, os::fd::AsRawFd};

use model::net::Tuple;
use rules::evaluate::Kind;
use rustix::net::{AddressFamily, SocketType, socket};

/// Of both of the node's devices.
pub const MAC: &str = "02:02:02:02:02:02";

pub fn frame(kind: Kind, Tuple { source, destination }: Tuple, sequence: u16) -> Vec<u8> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let addresses = [octets(source.ip), octets(destination.ip)].concat();
    let (words, checksum_at): (&[u16], _) = match kind {
        Kind::Syn => (&[source.port, destination.port, sequence, 0, 0, 0, 0x5002, 1024, 0, 0], 16),
        Kind::SynAck => (&[source.port, destination.port, 0, 7, sequence, 1, 0x5012, 1024, 0, 0], 16),
        _ => (&[source.port, destination.port, 8, 0], 6),
    };
    let mut transport: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
    let (protocol, length) = (kind.protocol(model::net::Family::Ipv4), transport.len() as u8);
    let sum = checksum(&[&addresses[..], &[0, protocol, 0, length], &transport].concat());
    transport[checksum_at..][..2].copy_from_slice(&sum);
    let (ether_type, network) = if source.ip.is_ipv4() {
        let mut header = [&[0x45, 0, 0, 20 + length, 0, 0, 0, 0, 64, protocol, 0, 0][..], &addresses].concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum);
        ([0x08, 0x00], header)
    } else {
        ([0x86, 0xdd], [&[0x60, 0, 0, 0, 0, length, protocol, 64][..], &addresses].concat())
    };
    [&[2; 6][..], &[6; 6], &ether_type, &network, &transport].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    (0xffff - (sum % 0xffff) as u16).to_be_bytes()
}

pub fn send(device: &str, frame: &[u8]) {
    thread_local! {
        // Closing a packet socket takes the kernel many milliseconds, so each namespace keeps one.
        static SOCKET: std::os::fd::OwnedFd = socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    }
    let name = CString::new(device).unwrap();
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        // SAFETY: `name` is a C string that outlives the call.
        sll_ifindex: unsafe { libc::if_nametoindex(name.as_ptr()) } as i32,
        sll_protocol: 0,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (socket, size) = (SOCKET.with(AsRawFd::as_raw_fd), size_of_val(&address) as u32);
    // SAFETY: both pointers are valid for the lengths given with them.
    let sent =
        unsafe { libc::sendto(socket, frame.as_ptr().cast(), frame.len(), 0, (&raw const address).cast(), size) };
    assert_eq!(sent, frame.len() as isize, "{}", std::io::Error::last_os_error());
}
