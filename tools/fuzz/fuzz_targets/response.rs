//! Input: four bytes that give the sizes of the pieces, then what an instance sends.

#![no_main]

// The router keeps its client private.
#[path = "../../../crates/traffic/router/src/upstream"]
mod upstream {
    mod decoder;
    mod head;
    pub mod properties;

    use decoder::Decoder;
    type Malformed = &'static str;
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((splits, wire)) = input.split_at_checked(4) {
        upstream::properties::check(wire, splits);
    }
});
