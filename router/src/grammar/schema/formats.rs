//! The values of `format`: those of JSON Schema and OpenAPI, and those that pydantic writes.

pub enum Format {
    /// It says how to use a string, and rules out none.
    Free,
    /// llguidance has it under this name.
    Known(&'static str),
    /// All that this matches has the format.
    Pattern(String),
}

/// llguidance's own dates include the year 0, a 29 February in every year and a 60th second, which parsers refuse.
const DATE: &str = concat!(
    r"(?:(?:\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)-",
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const HEX: &str = "[0-9a-fA-F]";
const URI_LETTER: &str = r"(?:[\w.~!$&'()*+,;=-]|%[0-9a-fA-F]{2})";
const REGEX_ATOM: &str = r"(?:[\w ,:;@/=.-]|\\[dDwWsS.*+?()\[\]{}|^$\\]|\[\^?(?:[\w .]|a-z|A-Z|0-9|\\[dws.])+\])";

pub fn named(name: &str) -> Option<Format> {
    let ipv4 = format!(r"{OCTET}(?:\.{OCTET}){{3}}");
    let group = format!("{HEX}{{1,4}}");
    let ipv6 = format!("(?:{group}(?::{group}){{7}}|(?:{group}(?::{group}){{0,2}})?::(?:{group}(?::{group}){{0,3}})?)");
    let ipv4_interface = format!(r"{ipv4}/(?:3[0-2]|[12]?\d)");
    let ipv6_interface = format!(r"{ipv6}/(?:12[0-8]|1[01]\d|[1-9]?\d)");
    // The bits of a network's address that its prefix leaves over have to be 0.
    let ipv4_network = format!(r"{OCTET}\.(?:0\.0\.0/8|{OCTET}\.(?:0\.0/16|{OCTET}\.(?:0/24|{OCTET}/32)))");
    let ipv6_network = format!("{group}(?:::/16|:{group}(?:::/32|:{group}(?:::/48|:{group}::/64)))");
    let base64 = |letter: &str| format!("(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?");
    let pattern = match name {
        "binary" | "password" | "path" | "file-path" | "directory-path" | "int-or-string" | "string" | "text"
        | "textarea" | "markdown" | "html" => return Some(Format::Free),
        "duration" => return Some(Format::Known("duration")),
        "email" | "idn-email" => return Some(Format::Known("email")),
        "hostname" | "idn-hostname" => return Some(Format::Known("hostname")),
        "ipv6" => return Some(Format::Known("ipv6")),
        "uri" | "url" | "iri" | "multi-host-uri" => return Some(Format::Known("uri")),
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{DATE}T{TIME}"),
        "uuid" | "guid" => format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            format!("{HEX}{{8}}-{HEX}{{4}}-{}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}", &name[4..])
        }
        "ipv4" | "ip-address" => ipv4,
        "ipvanyaddress" => format!("{ipv4}|{ipv6}"),
        "ipv4interface" => ipv4_interface,
        "ipv6interface" => ipv6_interface,
        "ipvanyinterface" => format!("{ipv4_interface}|{ipv6_interface}"),
        "ipv4network" => ipv4_network,
        "ipv6network" => ipv6_network,
        "ipvanynetwork" => format!("{ipv4_network}|{ipv6_network}"),
        "byte" | "base64" => base64("[A-Za-z0-9+/]"),
        "base64url" => base64("[A-Za-z0-9_-]"),
        "name-email" => r"\p{L}+(?: \p{L}+)* <\w+(?:[.+-]\w+)*@[a-z0-9]+(?:[.-][a-z0-9]+)*\.[a-z]{2,}>".to_owned(),
        "color" => format!("#(?:{HEX}{{3}}){{1,2}}"),
        "fraction" => r"-?\d+(?:/[1-9]\d*)?".to_owned(),
        "int32" => r"0|-?[1-9]\d{0,8}".to_owned(),
        "int64" => r"0|-?[1-9]\d{0,17}".to_owned(),
        "uint32" => r"0|[1-9]\d{0,8}".to_owned(),
        "uint64" => r"0|[1-9]\d{0,18}".to_owned(),
        "json-pointer" => "(?:/(?:[^~/]|~[01])*)*".to_owned(),
        "relative-json-pointer" => r"(?:0|[1-9]\d*)(?:#|(?:/(?:[^~/]|~[01])*)*)".to_owned(),
        "uri-reference" | "iri-reference" => {
            let (path, rest) = (format!("(?:/{URI_LETTER}+)*/?"), format!("(?:{URI_LETTER}|[/?:@])*"));
            format!(r"(?:[a-z][a-z0-9+.-]*://[\w.-]+(?::\d+)?|{URI_LETTER}*){path}(?:\?{rest})?(?:#{rest})?")
        }
        "uri-template" => r"(?:[\w.~!$&()*+,;=:/?#@-]|\{[+#./;?&]?\w+(?:,\w+)*\})*".to_owned(),
        "regex" => {
            let repeated = |item: &str| format!(r"(?:{item}(?:[*+?]|\{{\d{{1,3}},?\}})?)");
            let flat = repeated(REGEX_ATOM);
            let item = repeated(&format!(r"(?:{REGEX_ATOM}|\((?:{flat}|\|)*\))"));
            format!(r"\^?(?:{item}|\|)*\$?")
        }
        _ => return None,
    };
    Some(Format::Pattern(format!("^(?:{pattern})$")))
}
