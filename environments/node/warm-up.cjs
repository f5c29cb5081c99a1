// A function that the server loads and calls before it listens.

/** @param {{request: {url: string}}} context */
module.exports = async ({ request }) => ({ status: 200, body: request.url === "/" ? "" : {}, headers: { A: "b" } });
