//! Sockets from `/proc/net`, for a node that has not loaded the modules for socket diagnostics.
//! These tables lack a listener's backlog, and whether it is for IPv6 alone.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::IpAddr,
};

use model::net::{Address, SocketId};

const LISTEN: u8 = 10;

#[derive(Debug, PartialEq)]
pub struct Row {
    pub socket: SocketId,
    pub own: Address,
    pub peer: Address,
    pub state: u8,
    /// For a listener, the connections that wait for `accept`.
    pub queued: u32,
}

/// Those of the calling thread's namespace whose state has its bit in `states`.
pub fn read(protocol: &str, states: u32) -> io::Result<Vec<Row>> {
    let mut kept = Vec::new();
    for family in ["", "6"] {
        let table = match File::open(format!("/proc/thread-self/net/{protocol}{family}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && family == "6" => continue,
            table => table?,
        };
        for line in BufReader::new(table).lines() {
            match row(&line?) {
                Some(row) if 1u32.checked_shl(row.state.into()).is_some_and(|bit| states & bit != 0) => kept.push(row),
                // Listeners come first, and a busy node's connections take long to list.
                Some(_) if states == 1 << LISTEN => break,
                _ => {}
            }
        }
    }
    Ok(kept)
}

/// One of the `TcpExt` counters of the calling thread's namespace.
pub fn tcp_counter(wanted: &str) -> Option<u64> {
    let counters = fs::read_to_string("/proc/thread-self/net/netstat").ok()?;
    let mut lines = counters.lines().filter(|line| line.starts_with("TcpExt:")).map(str::split_ascii_whitespace);
    let (_, value) = lines.next()?.zip(lines.next()?).find(|(name, _)| *name == wanted)?;
    value.parse().ok()
}

fn row(line: &str) -> Option<Row> {
    let words: Vec<&str> = line.split_ascii_whitespace().collect();
    let [_, own, peer, state, queues, _, _, _, _, inode, ..] = words[..] else { return None };
    Some(Row {
        socket: SocketId(inode.parse().ok()?),
        own: address(own)?,
        peer: address(peer)?,
        state: u8::from_str_radix(state, 16).ok()?,
        queued: u32::from_str_radix(queues.split_once(':')?.1, 16).ok()?,
    })
}

/// The address is printed as the machine's own 32-bit words.
fn address(text: &str) -> Option<Address> {
    let (ip, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(bytes) => <[u8; 16]>::try_from(bytes).ok()?.into(),
    };
    Some(Address { ip, port: u16::from_str_radix(port, 16).ok()? })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_is_found_with_its_queue_in_either_family() {
        for any_port in ["127.0.0.1:0", "[::ffff:127.0.0.1]:0"] {
            let listener = TcpListener::bind(any_port).unwrap();
            let address = listener.local_addr().unwrap();
            let _waiting = TcpStream::connect(address).unwrap();
            let own = Address { ip: address.ip(), port: address.port() };
            let found = read("tcp", 1 << LISTEN).unwrap().into_iter().find(|row| row.own == own).unwrap();
            assert_eq!((found.state, found.queued), (LISTEN, 1));
        }
    }

    #[test]
    fn the_heading_and_a_damaged_line_are_no_sockets() {
        assert_eq!(
            row("sl local_address rem_address st tx_queue rx_queue tr tm->when retrnsmt uid timeout inode"),
            None
        );
        assert_eq!(row("0: 0100007:0050 00000000:0000 0A 0:0 00:0 0 0 0 17"), None);
    }
}
