const bytes = require("bytes");

module.exports = async () => ({ status: 200, body: `${bytes(1234567)}\n` });
