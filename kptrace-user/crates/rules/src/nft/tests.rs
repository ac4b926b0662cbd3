use model::{
    facts::rules::TableFamily,
    net::{Family, Hook},
};
use proptest::{collection::vec, prelude::*, sample::select};

use crate::{ParseError, Ruleset, Site, parse, rule::Action};

const LISTED: &str = r#"table inet site { # handle 4
	comment "ours"
	set admins { # handle 2
		type ipv4_addr
		flags interval
		elements = { 10.0.0.0/8, 192.0.2.7,
			     198.51.100.1-198.51.100.9 }
	}

	ct helper ftp {
		type "ftp" protocol tcp
	}

	chain input { # handle 1
		type filter hook input priority filter + 10; policy drop;
		ct state established,related counter packets 12 bytes 3400 accept # handle 5
		ip saddr @admins tcp dport { 22, 30000-32767 } jump mine comment "say } no; # now" # handle 6
	}

	chain mine { # handle 3
		reject with icmpx admin-prohibited # handle 7
	}
}
"#;

const JSON: &str = r#"{"nftables": [{"metainfo": {"version": "1.0.6"}},
{"table": {"family": "inet", "name": "site", "handle": 4}},
{"chain": {"family": "inet", "table": "site", "name": "input", "type": "filter", "hook": "input", "prio": 10, "policy": "drop"}},
{"chain": {"family": "inet", "table": "site", "name": "mine"}},
{"rule": {"family": "inet", "table": "site", "chain": "input", "expr": [{"match": {"op": "in", "left": {"ct": {"key": "state"}}, "right": ["established", "related"]}}, {"counter": {"packets": 12}}, {"accept": null}]}},
{"rule": {"family": "inet", "table": "site", "chain": "input", "comment": "say } no; # now", "expr": [{"match": {"op": "==", "left": {"payload": {"protocol": "ip", "field": "saddr"}}, "right": "@admins"}}, {"match": {"op": "==", "left": {"payload": {"protocol": "tcp", "field": "dport"}}, "right": {"set": [22, {"range": [30000, 32767]}]}}}, {"jump": {"target": "mine"}}]}},
{"rule": {"family": "inet", "table": "site", "chain": "mine", "expr": [{"reject": {"type": "icmpx", "expr": "admin-prohibited"}}]}}]}
"#;

/// Without the handles, which only `-a` shows.
fn contents(rules: &Ruleset) -> Vec<String> {
    let mut all: Vec<_> =
        rules.tables.iter().map(|it| format!("{it:?} {:?} {:?}", it.family, it.base_chains)).collect();
    rules.tables[0].each_rule(|_| true, |chain, rule| all.push(format!("{chain} {rule:?}")));
    all
}

fn message(text: &str) -> String {
    parse(text).err().expect("an error").to_string()
}

#[test]
fn a_listing_gives_its_base_chains_and_rules() {
    let rules = parse(LISTED).unwrap();
    let table = &rules.tables[0];
    let base = &table.base_chains[0];
    assert_eq!(
        (table.family, base.site, base.priority, base.drops_by_policy),
        (Some(TableFamily::Inet), Site::Hook(Hook::Input), 10, true)
    );
    let [first, second] = &table.chain("input").unwrap().rules[..] else { panic!("not two rules") };
    assert_eq!((first.handle, &*first.text), (Some(5), "ct state established,related counter accept"));
    assert_eq!((second.target(), second.comment.as_deref()), (Some("mine"), Some("say } no; # now")));
    assert_eq!(second.summary().ports, [22..=22, 30000..=32767]);
}

#[test]
fn json_gives_the_same_as_text() {
    assert_eq!(
        contents(&parse(&format!("$ sudo nft -j list ruleset\n{JSON}$ ")).unwrap()),
        contents(&parse(LISTED).unwrap())
    );
}

#[test]
fn a_file_written_by_hand_is_read_too() {
    let text = "#!/usr/sbin/nft -f\nflush ruleset\ntable filter {\n chain in { type filter hook input priority 0; policy drop; tcp dport {ssh,80} accept; } # web\n}";
    let rules = parse(text).unwrap();
    assert_eq!(
        rules.named("filter", Family::Ipv4).next().unwrap().chain("in").unwrap().summary().rules[0].ports,
        [22..=22, 80..=80]
    );
    assert!(message(&format!("{text}\ninclude \"/etc/nftables.d/*\"")).starts_with("line 6: found `include"));
}

#[test]
fn a_statement_that_is_not_known_may_do_anything() {
    let last = |text| super::parse_rule(text).clauses.pop().unwrap().action;
    for text in ["tcp dport 80 frobnicate accept", "ip daddr set 192.0.2.1 accept", "dup to 192.0.2.1", "tcp dport"] {
        assert_eq!(last(text), Action::Unknown, "{text}");
    }
    assert_eq!(last("ip dscp cs1 meta priority set 1:1 osf name \"Linux\" drop"), Action::Drop);
}

#[test]
fn a_damaged_dump_gets_its_line_and_cause() {
    let cut = &LISTED[..LISTED.find("\t\tip saddr").unwrap()];
    assert_eq!(message(cut), "line 16: the dump is cut short inside `chain input`, which starts at line 14");
    assert!(message(&LISTED[LISTED.find("\tchain input").unwrap()..]).contains("is the start missing?"));
    assert!(message(&LISTED.replace(" jump mine", " ju\nmp mine")).starts_with("line 18: found `mp mine"));
    assert!(message(&LISTED.replace("\t\treject", "\t\t...\n\t\treject")).starts_with("line 21: found `...`"));
    assert!(message(&LISTED.replace("filter + 10", "soon")).starts_with("line 15: "));
    assert!(message(&LISTED.repeat(2)).contains("each table once"));
    assert_eq!(message(&JSON[..400]), "line 5: the output of `nft -j` is cut short");
    assert!(message(&JSON.replace("\"site\", \"name\": \"mine\"", "\"si\nte\"")).contains("is damaged at column"));
}

#[test]
fn both_kinds_of_rules_may_share_a_file_and_iptables_own_words_win() {
    let by_nft = "table ip filter {\n\tchain INPUT {\n\t\ttype filter hook input priority filter; policy accept;\n\t\tcounter drop\n\t}\n}\n";
    for header in ["(nf_tables)", "on Mon"] {
        let saved = format!(
            "# Generated by iptables-save v1.8.7 {header}\n*filter\n:INPUT ACCEPT\n-A INPUT -m time -j DROP\nCOMMIT\n"
        );
        let rules = parse(&format!("{LISTED}{by_nft}{saved}")).unwrap();
        let texts: Vec<_> =
            rules.named("filter", Family::Ipv4).map(|it| &*it.chain("INPUT").unwrap().rules[0].text).collect();
        assert_eq!((rules.tables.len(), texts), (2, vec!["-A INPUT -m time -j DROP"]));
    }
    assert_eq!(parse(LISTED).unwrap().add(parse(JSON).unwrap()), Err(ParseError::TableTwice("site".into())));
}

proptest! {
    #![proptest_config(model::testing::seeded())]

    #[test]
    fn pasting_changes_nothing(
        above in select(&["", "\u{feff}", "[root@node ~]# nft -a list ruleset\n", "Here it is:\n```\n"]),
        indent in select(&["", "    ", "> ", "\u{a0}"]),
        tab in select(&["\t", "    ", "        ", ""]),
        ending in select(&["\n", "\r\n", "  \n", "\n\n"]),
        below in select(&["", "```\nThanks", "# Warning: table ip nat is managed by iptables-nft, do not touch!\n$"]),
    ) {
        let lines: String = LISTED.lines().map(|line| format!("{indent}{}{ending}", line.replace('\t', tab))).collect();
        prop_assert_eq!(contents(&parse(&format!("{above}{lines}{below}")).unwrap()), contents(&parse(LISTED).unwrap()));
    }

    #[test]
    fn a_dump_that_is_cut_is_refused(text in select(&[LISTED, JSON]), share in 0.02..0.99f64) {
        prop_assert!(parse(&text[..(text.len() as f64 * share) as usize]).is_err());
    }

    #[test]
    fn shuffled_words_give_a_rule(
        words in vec((select(WORDS.split(' ').collect::<Vec<_>>()), "[ ,.:/é\"{}(-]{0,1}"), 0..14),
    ) {
        let text: String = words.iter().map(|(word, noise)| format!("{word}{noise} ")).collect();
        prop_assert!(!super::parse_rule(&text).clauses.is_empty());
        _ = parse(&format!("table ip t {{\nchain c {{\n{text}\n}}\nset s {{\nelements = {text}\n}}\n}}"));
    }
}

const WORDS: &str = "ip daddr saddr tcp dport flags ct state mark meta set map vmap . : { } , & | != 80 0x1 10.0.0.0/8 @s \
                     dnat to addr port numgen random mod 2 fib type oif missing limit rate update meter xt match jump \
                     drop comment log prefix * / @th jhash redirect reject with";
