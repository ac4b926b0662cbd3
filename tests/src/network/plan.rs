//! The lab's names and addresses. They exist only inside its namespaces, so all labs share them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use serde::Deserialize;

pub const NODE_PORT: u16 = 30465;
pub const POD_PORT: u16 = 8443;
/// The name of the dashboard's pod, which is also its greeting.
pub const DASHBOARD: &str = "dashboard";

/// The API server, which is also everyone's default gateway and forwards nothing.
pub const CONTROL_PLANE: Addresses = Addresses::on_lan(1);
pub const CLIENT: Addresses = Addresses::on_lan(100);
pub const POD_CIDRS: &str = "10.32.0.0/16,fd00:32::/32";
pub const SERVICE_CIDRS: &str = "10.96.0.0/16,fd00:96::/112";

#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    const fn on_lan(host: u8) -> Self {
        Self {
            v4: Ipv4Addr::new(192, 168, 50, host),
            v6: Ipv6Addr::new(0xfd00, 0x50, 0, 0, 0, 0, 0, same_digits(host)),
        }
    }

    pub fn both(self) -> [IpAddr; 2] {
        [self.v4.into(), self.v6.into()]
    }
}

/// The number that reads in hexadecimal as `number` does in decimal, so `.11` pairs with `::11`.
const fn same_digits(number: u8) -> u16 {
    let number = number as u16;
    number / 100 * 0x100 + number / 10 % 10 * 0x10 + number % 10
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Node {
    #[default]
    Master1 = 1,
    Master2,
    Master3,
}

impl Node {
    pub const ALL: [Self; 3] = [Self::Master1, Self::Master2, Self::Master3];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn addresses(self) -> Addresses {
        Addresses::on_lan(10 + self.number())
    }

    /// The dashboard's NodePort on this node's IPv4 address.
    pub fn node_port(self) -> SocketAddr {
        self.port(NODE_PORT)
    }

    pub fn port(self, port: u16) -> SocketAddr {
        (self.addresses().v4, port).into()
    }

    /// An address in this node's pod subnets: 0 is the subnet, 1 the bridge, and pods follow.
    pub fn pod_subnet(self, host: u8) -> Addresses {
        Addresses {
            v4: Ipv4Addr::new(10, 32, self.number(), host),
            v6: Ipv6Addr::new(0xfd00, 0x32, self.number().into(), 0, 0, 0, 0, same_digits(host)),
        }
    }

    /// The addresses of the VXLAN device.
    pub fn tunnel(self) -> Addresses {
        Addresses { v4: self.pod_subnet(0).v4, v6: Ipv6Addr::new(0xfd00, 0x32, 0, 0, 0, 0, 0, self.number().into()) }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "master{}", self.number())
    }
}
