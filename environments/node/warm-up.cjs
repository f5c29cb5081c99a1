// A function that the server loads and calls before it listens.

/** @param {{request: {body: unknown}}} context */
module.exports = async (context) => ({ status: 200, body: context.request.body ?? "", headers: { "X-Warm": "1" } });
