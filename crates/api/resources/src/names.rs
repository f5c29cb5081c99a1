//! Kubernetes' rules for names.

/// In each tenant's namespace. Whoever may get a token for it may use the control API for that tenant.
pub const TENANT_ACCOUNT: &str = "meitner-cli";

/// What [`is_label`] asks for, in words.
pub const LABEL_RULE: &str =
    "use 1 to 63 lower-case letters, digits and '-', with a letter or digit at both ends";

/// Whether `name` is a DNS-1123 label.
pub fn is_label(name: &str) -> bool {
    name.len() <= 63 && is_dns_part(name)
}

/// Whether `name` is a DNS-1123 subdomain, as the name of any object must be.
pub fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_part)
}

/// The error says what is wrong with `name` and how to name things.
pub fn check_label(name: &str) -> Result<(), String> {
    if is_label(name) { Ok(()) } else { Err(format!("{name:?} is not a valid name; {LABEL_RULE}")) }
}

/// Makes a label out of any text, such as a file name.
pub fn kubify(text: &str) -> String {
    let plain = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let name: String = plain.chars().skip_while(|c| !c.is_ascii_alphabetic()).take(63).collect();
    match name.trim_end_matches('-') {
        "" => "default".to_owned(),
        name => name.to_owned(),
    }
}

fn is_dns_part(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('-')
        && !part.ends_with('-')
        && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

/// Random bytes as a version 4 UUID.
pub fn uuid(random: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(random) & !(0xf << 76 | 3 << 62) | 4 << 76 | 2 << 62);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]).join("-")
}
