//! IPVS's table, from `/proc`: asking over netlink would load its module.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr},
};

use model::{
    facts::ipvs::{Server, VirtualService},
    net::Address,
};

use model::net::Protocol;

/// Empty if IPVS is not loaded.
pub fn read() -> io::Result<Vec<VirtualService>> {
    match fs::read_to_string("/proc/thread-self/net/ip_vs") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        table => Ok(parse(&table?)),
    }
}

/// A service that is chosen by a packet's mark has no address, and is left out with its servers.
fn parse(table: &str) -> Vec<VirtualService> {
    let (mut services, mut current) = (Vec::new(), None::<VirtualService>);
    for line in table.lines() {
        match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            ["->", at, method, weight, ..] => {
                if let (Some(service), Some(address), Ok(weight)) = (&mut current, address(at), weight.parse()) {
                    service.servers.push(Server { address, weight, is_translated: method == "Masq" });
                }
            }
            [protocol, at, scheduler, ..] => {
                services.extend(current.take());
                current =
                    protocol.parse::<Protocol>().ok().zip(address(at)).map(|(protocol, address)| VirtualService {
                        protocol: protocol as u8,
                        address,
                        scheduler: scheduler.into(),
                        servers: Vec::new(),
                    });
            }
            _ => {}
        }
    }
    services.into_iter().chain(current).collect()
}

fn address(text: &str) -> Option<Address> {
    let (ip, port) = text.rsplit_once(':')?;
    let ip = match ip.strip_prefix('[') {
        Some(ip) => IpAddr::V6(ip.strip_suffix(']')?.parse().ok()?),
        None => Ipv4Addr::from_bits(u32::from_str_radix(ip, 16).ok()?).into(),
    };
    Some(Address { ip, port: u16::from_str_radix(port, 16).ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_service_gets_its_own_servers() {
        let table = "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  C0A8320B:7701 rr persistent 2700000 FFFFFFFF
  -> 0A200202:20FB      Masq    0      3          0
FWM  00000007 wlc
  -> 0A200909:0050      Route   1      0          0
UDP  [fd00:0050:0000:0000:0000:0000:0000:0011]:0035 lc
  -> [fd00:0032:0002:0000:0000:0000:0000:0002]:0035      Tunnel  5      0          0
";
        let [first, second] = &parse(table)[..] else { panic!("{:?}", parse(table)) };
        let lack = "Every server of IPVS's virtual service 192.168.50.11:30465 has weight 0: 10.32.2.2:8443.";
        assert_eq!((first.protocol, first.lack().as_deref()), (6, Some(lack)));
        assert_eq!((second.protocol, second.address.to_string()), (17, "[fd00:50::11]:53".into()));
        assert!(matches!(second.servers[..], [Server { weight: 5, is_translated: false, .. }]));
    }
}
