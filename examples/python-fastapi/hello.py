from fastapi import Request


async def main(request: Request) -> dict[str, str]:
    return {"greeting": f"Hello, {request.query_params.get('name', 'world')}!"}
